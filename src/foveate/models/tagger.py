"""The tagger's outputs: from a single pass with a head for each image size, or from glimpses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from foveate.models.backbone import BackboneOutput
from foveate.models.glimpse import GlimpseNetwork, GlimpseOutput, get_taken_mask
from foveate.nn import Episode, Evidence, EvidenceHead, RecurrentAttention
from foveate.ops.boxes import compute_box_areas

type TaggerHead = EvidenceHead | RecurrentAttention

_MIN_FILLED_FRACTION = 0.6  # Of a window's area.


class TaggerOutput(NamedTuple):
    """The tagger's output for a batch. Coordinates are fractions of the image size.

    Attributes:
        scores: Probabilities, in float64 so that those near 1 still differ, [B, C].
        boxes: Each class's evidence region, [B, C, 4].
        points: The peak of the evidence in each region, [B, C, 2].
        glimpses: The center of each window, or of each of RARL's steps, [B, T, 2].
        windows: The windows encoded after the glance, [B, T, 4]; zero after the stop. A single pass
            has none.
        scores_by_budget: The scores with at most 0 to T windows, [B, T + 1, C].
    """

    scores: Tensor
    boxes: Tensor
    points: Tensor
    glimpses: Tensor
    windows: Tensor
    scores_by_budget: Tensor

    def list_glimpses(self) -> tuple[Tensor, Tensor]:
        """Return the `glimpses` and `windows` of one image's row, without those after the stop."""
        is_taken = get_taken_mask(self.windows)
        return self.glimpses[is_taken] if len(is_taken) else self.glimpses, self.windows[is_taken]


@dataclass(frozen=True)
class FeatureCrop:
    """A square crop of the feature map of one view, for the head at `head_index`.

    Attributes:
        fraction: The crop's width as a fraction of the feature map's width.
        position: From (0, 0) at the top left to (1, 1) at the bottom right.
        flip_image: Whether the view is of the horizontally flipped image.
        flip_map: Whether the feature map is flipped before it is cropped.
    """

    head_index: int
    fraction: float
    position: tuple[float, float]
    flip_image: bool
    flip_map: bool

    def crop_map(self, feature_map: Tensor) -> Tensor:
        left, top, size = self._compute_window(feature_map.shape[1])
        feature_map = feature_map.flip(2) if self.flip_map else feature_map
        return feature_map[:, top : top + size, left : left + size]

    def to_image_coordinates(self, points: Tensor, map_size: int) -> Tensor:
        """Convert `points` [..., 2] from fractions of the crop to fractions of the image."""
        left, top, size = self._compute_window(map_size)
        x, y = (points[..., 0] * size + left) / map_size, (points[..., 1] * size + top) / map_size
        return torch.stack([1 - x if self.flip_map or self.flip_image else x, y], dim=-1)

    def _compute_window(self, map_size: int) -> tuple[int, int, int]:
        size = max(1, round(self.fraction * map_size))
        left, top = (round(offset * (map_size - size)) for offset in self.position)
        return left, top, size


class TaggerNetwork(nn.Module):
    """The tagger's trainable layers, which take the backbone's features.

    Args:
        crops: The crops whose scores are averaged. The returned glimpses are those of the first
            crop.
        use_softmax: Normalize the scores over the classes, as the paper does.
    """

    def __init__(
        self, heads: Sequence[TaggerHead], crops: Sequence[FeatureCrop], use_softmax: bool
    ) -> None:
        super().__init__()
        self.heads, self.crops, self.use_softmax = nn.ModuleList(heads), crops, use_softmax

    def forward(self, features: Sequence[BackboneOutput]) -> TaggerOutput:
        """Predict from the `features` of each crop's view.

        A class's region comes from the crop with the highest score for that class.
        """
        outputs = map(self._predict_crop, self.crops, features)
        logits, boxes, points, glimpses = map(torch.stack, zip(*outputs, strict=True))
        logits = to_float64(logits)
        scores = logits.softmax(-1) if self.use_softmax else logits.sigmoid()  # [crops, B, C]
        best_crops = scores.argmax(0)[None, ..., None]
        boxes, points = (x.gather(0, best_crops.expand_as(x[:1]))[0] for x in (boxes, points))
        scores = scores.mean(0)
        return TaggerOutput(scores, boxes, points, glimpses[0], boxes[:, :0], scores[:, None])

    def run_head(self, crop: FeatureCrop, features: BackboneOutput) -> Episode | Evidence:
        return self.heads[crop.head_index](crop.crop_map(features.feature_map), features.embedding)

    def _predict_crop(self, crop: FeatureCrop, features: BackboneOutput) -> tuple[Tensor, ...]:
        output = self.run_head(crop, features)
        boxes, points = output.locate()
        if isinstance(output, Episode):
            logits, locations = output.logits, output.locations
        else:
            logits, locations = output.pool_globally(), points[:, :0]
        corners, points, glimpses = (
            crop.to_image_coordinates(coordinates, features.feature_map.shape[1])
            for coordinates in (boxes.unflatten(-1, (2, 2)), points, locations)
        )
        boxes = torch.cat([corners.amin(-2), corners.amax(-2)], dim=-1)  # A flip swaps x1 and x2.
        return logits, boxes, points, glimpses


def summarize_glimpses(network: GlimpseNetwork, output: GlimpseOutput) -> TaggerOutput:
    scores = to_float64(output.trajectory.logits).sigmoid()
    boxes, points = output.evidence.locate()
    if output.windows.shape[1]:
        boxes, points = _refine_regions(network, output, boxes, points)
    centers = (output.windows[..., :2] + output.windows[..., 2:]) / 2
    return TaggerOutput(scores[:, -1], boxes, points, centers, output.windows, scores)


def _refine_regions(
    network: GlimpseNetwork, output: GlimpseOutput, glance_boxes: Tensor, glance_points: Tensor
) -> tuple[Tensor, Tensor]:
    """Locate each class in the smallest window with a positive logit for it, if there is one."""
    trajectory, patch_count = output.trajectory, output.trajectory.patch_logits.shape[2]
    is_positive = trajectory.window_logits > 0  # [B, T, C]
    # The logit only breaks ties between the windows of one scale.
    priorities = (
        0.1 * trajectory.window_logits.sigmoid()
        - compute_box_areas(output.windows).log()[..., None]
    )
    steps = (priorities + 1).masked_fill(~is_positive, 0).argmax(1)  # [B, C]
    windows = output.windows.gather(1, steps[..., None].expand(-1, -1, 4))
    cells = trajectory.patch_logits.gather(1, steps[:, None, None].expand(-1, 1, patch_count, -1))
    boxes, points = Evidence(cells[:, 0, 0], cells[:, 0], *network.glimpse_grid).locate()
    fills_window = compute_box_areas(boxes)[..., None] > _MIN_FILLED_FRACTION
    origins, sizes = windows[..., :2], windows[..., 2:] - windows[..., :2]
    points = origins + sizes * points
    starts, ends = origins + sizes * boxes[..., :2], origins + sizes * boxes[..., 2:]
    # A window may hold only a part of a large object, whose whole extent the glance has.
    glance_starts, glance_ends = glance_boxes[..., :2], glance_boxes[..., 2:]
    is_inside = ((glance_starts <= points) & (points <= glance_ends)).all(-1, keepdim=True)
    union = torch.cat([starts.minimum(glance_starts), ends.maximum(glance_ends)], dim=-1)
    boxes = union.where(fills_window & is_inside, torch.cat([starts, ends], dim=-1))
    is_found = is_positive.any(1)[..., None]
    return boxes.where(is_found, glance_boxes), points.where(is_found, glance_points)


def to_float64(logits: Tensor) -> Tensor:
    return logits if logits.is_mps else logits.double()  # Apple's GPUs have no float64.
