"""Foveated detection: which windows to visit after the glance, and what each box owes to its view.

Every patch of the glance belongs to the window with the nearest center. The policy predicts how
many objects a visit would gain at each patch, so a window's expected reward is a sum over its own
patches. It does not depend on the other visits, and all windows are selected in one step.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.models.detector.proposers import create_size_tensor
from foveate.models.multi_layer import GRID_STRIDE
from foveate.nn import Candidates, DuplicateRemoval, GlimpsePolicy, GlimpseState
from foveate.nn.glimpse_policy import PolicyKind
from foveate.nn.layers import Standardizer
from foveate.ops.boxes import compute_box_areas, get_centers_and_sizes
from foveate.ops.regions import get_patch_centers, make_pixel_windows

VIEW_FEATURE_COUNT = 5

_MIN_EVIDENCE = 1e-3
_EDGE_MARGIN = 4.0  # In pixels. The box of an object that a window cuts may stop short of its edge.
_MAX_MARGIN = 64.0
_REDUNDANT_SCORE_FACTOR = 0.1


class WindowGrid(NamedTuple):
    """The `windows` [K, 4] of a source image of `size` [2], and each glance patch's window [N]."""

    windows: Tensor
    size: Tensor
    owners: Tensor

    @property
    def masks(self) -> Tensor:
        """Whether each patch belongs to each window, as floats [K, N]."""
        indices = torch.arange(self.windows.shape[0], device=self.owners.device)
        return (indices[:, None] == self.owners).float()

    def compute_margins(self, boxes: Tensor, windows: Tensor) -> Tensor:
        """Return the distance [N, T] from each box to the nearest edge of each window.

        It is negative unless the window contains the box. The image's own edges do not count.
        """
        gaps = (boxes[:, None] - windows) * boxes.new_tensor([1, 1, -1, -1])
        is_inner_edge = torch.cat([windows[:, :2] > 0, windows[:, 2:] < self.size], dim=1)
        return gaps.where(is_inner_edge, _MAX_MARGIN).amin(2).clamp(-_MAX_MARGIN, _MAX_MARGIN)


@dataclass(frozen=True)
class WindowLayout:
    """The geometry of the glance and the windows, which are both cut from one source image.

    Attributes:
        reduction: The glance is the source image, downscaled by this factor.
        window_size: The side of a window, in pixels of the source image.
        overlap: The minimum overlap of neighboring windows, as a fraction of their size.
    """

    reduction: int
    window_size: int
    overlap: float

    def make_grid(self, height: int, width: int, device: torch.device | None = None) -> WindowGrid:
        """Return the windows for a glance of `height` x `width` patches."""
        size = self.reduction * GRID_STRIDE * create_size_tensor((height, width), device)
        windows = make_pixel_windows(size.long(), self.window_size, self.overlap).float()
        points = (get_patch_centers(height, width, device) * size).round()
        offsets = points[:, None] - get_centers_and_sizes(windows)[0]
        return WindowGrid(windows, size, offsets.square().sum(2).argmin(1))

    def create_glance(self, source: Tensor) -> Tensor:
        """Downscale uint8 pixels [H, W, 3]."""
        means = functional.avg_pool2d(source.permute(2, 0, 1)[None].float(), self.reduction)
        return (means[0].permute(1, 2, 0) + 0.5).to(torch.uint8)

    def crop_window(self, source: Tensor, window: Tensor) -> Tensor:
        """Return the pixels of `window` [4]. A smaller `source` repeats its last row or column."""
        offsets = torch.arange(self.window_size, device=source.device)
        return _select_pixels(source, window[1].long() + offsets, window[0].long() + offsets)


class WindowNetwork(nn.Module):
    """The layers that glimpses add to a detector.

    Attributes:
        min_score: The policy's score from which a window is worth its cost.
        removal: The duplicate removal network for the candidates of all views of an image.
    """

    min_score: Tensor

    def __init__(
        self,
        layout: WindowLayout,
        channels: int,
        policy_kind: PolicyKind,
        removal: DuplicateRemoval | None,
    ) -> None:
        super().__init__()
        self.layout, self.removal = layout, removal
        self.standardizer = Standardizer(channels)
        self.policy = GlimpsePolicy(channels, policy_kind)
        self.min_score = nn.Buffer(torch.tensor(torch.finfo().min))

    def forward(self, feature_map: Tensor, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log of the expected gain of each window [K], and of each patch [N].

        Args:
            feature_map: The backbone's features of one glance, [h, w, D].
            boxes: Its proposals, in pixels of the glance, [R, 4], with their `scores` [R].
        """
        height, width, _ = feature_map.shape
        grid = self.layout.make_grid(height, width, boxes.device)
        patches = self.standardizer(feature_map.flatten(0, 1).float())[None]
        evidence = sum_by_patch(boxes, scores, height, width).view(1, 1, height, width)
        evidence = functional.avg_pool2d(evidence, 3, 1, 1).flatten()  # A proposal may be loose.
        evidence = evidence + _MIN_EVIDENCE * patches.square().mean(2)
        logits, saliency = evidence.new_zeros(1, 1), self.policy.compute_saliency(patches)
        is_visited = torch.zeros_like(grid.windows[None, :, 0], dtype=torch.bool)
        state = GlimpseState(
            logits, evidence[..., None], saliency, logits, torch.ones_like(saliency), is_visited
        )
        windows = grid.windows / grid.size.repeat(2)
        window_scores, patch_values = self.policy(state, logits, windows, grid.masks)
        return window_scores[0], patch_values[0]

    def select_windows(
        self, scores: Tensor, max_count: int | None = None, ignore_cost: bool = False
    ) -> Tensor:
        """Return the indices of the windows that are worth their cost, by descending score."""
        scores, indices = scores.sort(descending=True, stable=True)
        is_selected = scores >= (-torch.inf if ignore_cost else self.min_score)
        if max_count is not None:
            is_selected = is_selected & (is_selected.long().cumsum(0) <= max_count)
        return indices[is_selected]

    def place_glance_candidates(
        self, candidates: Candidates, grid: WindowGrid, windows: Tensor
    ) -> Candidates:
        """Scale to the source image. A box is redundant if one of `windows` [T, 4] contains it."""
        boxes = self.layout.reduction * candidates.boxes
        margins = functional.pad(grid.compute_margins(boxes, windows), (0, 1), value=-_MAX_MARGIN)
        margins = margins.amax(1)
        return _add_view_features(candidates, boxes, margins, margins >= _EDGE_MARGIN, -1)

    def place_window_candidates(
        self, candidates: Candidates, grid: WindowGrid, window: Tensor
    ) -> Candidates:
        """Shift to the source image. A box is redundant if the edge of `window` [4] cuts it."""
        boxes = candidates.boxes + window[:2].repeat(2)
        margins = grid.compute_margins(boxes, window[None])[:, 0]
        return _add_view_features(candidates, boxes, margins, margins < _EDGE_MARGIN, 1)


def pad_to_multiple(source: Tensor, divisor: int) -> Tensor:
    """Repeat the last row and column of `source` [H, W, 3] up to multiples of `divisor`."""
    lengths = ((length + divisor - 1) // divisor * divisor for length in source.shape[:2])
    return _select_pixels(source, *(torch.arange(x, device=source.device) for x in lengths))


def get_patch_indices(boxes: Tensor, height: int, width: int) -> Tensor:
    """Return the index of the patch that contains the center of each of the glance's `boxes`."""
    xs, ys = (get_centers_and_sizes(boxes)[0] / GRID_STRIDE).long().unbind(1)
    return ys.clamp(min=0).clamp(max=height - 1) * width + xs.clamp(min=0).clamp(max=width - 1)


def sum_by_patch(boxes: Tensor, weights: Tensor, height: int, width: int) -> Tensor:
    """Return the total weight of the boxes whose centers lie in each patch, [N]."""
    indices = get_patch_indices(boxes, height, width)
    return weights.new_zeros(height * width).scatter_add(0, indices, weights)


def _select_pixels(source: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Index `source` [H, W, 3]. An index past the end selects the last row or column."""
    for axis, indices in enumerate((rows, columns)):
        source = source.index_select(axis, indices.clamp(max=source.shape[axis] - 1))
    return source


def _add_view_features(
    candidates: Candidates, boxes: Tensor, margins: Tensor, is_redundant: Tensor, view_sign: int
) -> Candidates:
    """Lower the scores of the redundant boxes, and describe each box's view as its appearance.

    The lower score lets a classical rule merge views too. The network can undo it.
    """
    ones = torch.ones_like(margins)
    log_sizes = compute_box_areas(candidates.boxes).clamp(min=1).log() / 2 - 3
    features = view_sign * ones, 2 * is_redundant - 1.0, (margins / 8).tanh(), log_sizes, ones
    scores = candidates.scores * ones.masked_fill(is_redundant, _REDUNDANT_SCORE_FACTOR)
    return Candidates(boxes, scores, candidates.labels, torch.stack(features, dim=1))
