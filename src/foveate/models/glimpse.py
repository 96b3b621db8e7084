"""The glimpse loop: a glance at the whole image, then windows of its own pixels, until the stop."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from foveate.models.backbone import Backbone, BackboneOutput
from foveate.models.precision import round_to_float16
from foveate.nn import (
    Evidence,
    EvidenceFusion,
    EvidenceHead,
    GlimpsePolicy,
    GlimpseState,
    PatchHead,
    StopPolicy,
)
from foveate.nn.glimpse_policy import PolicyKind
from foveate.ops.loops import run_while_loop
from foveate.ops.regions import compute_pooling_weights, make_window_grid

type WindowEncoder = Callable[[Tensor | None, Tensor | None], BackboneOutput]
"""Encodes a batch of B images. With (None, None) it returns their glances. With windows [B, 4] and
a mask [B] it returns their glimpses, whose rows are arbitrary where the mask is False."""


@dataclass(frozen=True)
class GlimpseLayout:
    """The geometry and the budget that training has selected.

    Attributes:
        glance_size: The glance's height and width in pixels, in the images' mean aspect ratio.
        glimpse_size: A window is resized to a square of this many pixels.
        scales: The windows' sizes, as square roots of their fraction of the image's area.
        source_size: An image is decoded with at least this many pixels on its shorter side.
    """

    glance_size: tuple[int, int]
    glimpse_size: int
    scales: tuple[float, ...]
    overlap: float
    source_size: int
    max_count: int

    def make_window_grids(self) -> list[Tensor]:
        """Return the windows [K, 4] of each scale."""
        height, width = self.glance_size
        return [make_window_grid(scale, width / height, self.overlap) for scale in self.scales]

    def count_pixels(self, glimpse_count: float) -> float:
        """Return the number of pixels that the backbone encodes, which is the measure of cost."""
        return self.glance_size[0] * self.glance_size[1] + glimpse_count * self.glimpse_size**2

    def encode_pixels(
        self, backbone: Backbone, images: Sequence[Tensor], windows: Tensor | None = None
    ) -> BackboneOutput:
        """Encode `windows` [B, 4] of `images` [H, W, 3], or by default their glances.

        Features are rounded to the cache's float16, so that results do not depend on caching.
        """
        size = self.glance_size if windows is None else self.glimpse_size
        if windows is None:
            windows = torch.tensor([0.0, 0, 1, 1]).expand(len(images), 4)
        output = backbone.encode_windows(images, windows, size, precise_resize=True)
        return BackboneOutput(*(round_to_float16(x).float() for x in output[:2]))

    def create_pixel_encoder(self, backbone: Backbone, images: Sequence[Tensor]) -> WindowEncoder:
        """Return an encoder that can be exported. It also encodes the images that have stopped."""
        for size in (self.glance_size, (self.glimpse_size, self.glimpse_size)):
            backbone.prepare_input_size(size)  # The export's example may take no glimpse.
        return lambda windows, _: self.encode_pixels(backbone, images, windows)


class Trajectory(NamedTuple):
    """Up to T glimpses at each of B images. A step after an image's stop is zero, but for `logits`.

    Attributes:
        logits: The class logits after the glance and after each step, [B, T + 1, C].
        selections: The window of each step, one-hot, [B, T, K].
        maps: The policy's distribution over the glance's patches before each step, [B, T, N].
        window_logits: The class logits of each glimpse alone, [B, T, C].
        patch_logits: Those of its M patches, [B, T, M, C].
        patch_features: The features of its patches, [B, T, M, D].
    """

    logits: Tensor
    selections: Tensor
    maps: Tensor
    window_logits: Tensor
    patch_logits: Tensor
    patch_features: Tensor


class GlimpseOutput(NamedTuple):
    """The `glance` features and their `evidence`, the `trajectory`, and its `windows` [B, T, 4]."""

    glance: BackboneOutput
    evidence: Evidence
    trajectory: Trajectory
    windows: Tensor


class GlimpseNetwork(nn.Module):
    """The trainable layers of the glimpse loop. The backbone is behind a `WindowEncoder`.

    Args:
        glance_shape: The height, width and channel count of the glance's feature map.
        glimpse_grid: The height and width of a glimpse's feature map.
    """

    def __init__(
        self,
        layout: GlimpseLayout,
        glance_shape: Sequence[int],
        glimpse_grid: Sequence[int],
        class_count: int,
        fold_count: int,
        policy_kind: PolicyKind,
    ) -> None:
        super().__init__()
        height, width, channels = glance_shape
        self.layout, self.glimpse_grid, self.class_count = layout, tuple(glimpse_grid), class_count
        self.glance_head = EvidenceHead(channels, class_count, fold_count=fold_count)
        self.window_head = PatchHead(channels, class_count, fold_count)
        self.policy = GlimpsePolicy(channels, policy_kind)
        self.fusion, self.stop = EvidenceFusion(), StopPolicy()
        windows = torch.cat(layout.make_window_grids())
        weights = compute_pooling_weights(windows, height, width)[:, 0]
        self.windows = nn.Buffer(windows, persistent=False)
        self.masks = nn.Buffer(weights / weights.amax(1, keepdim=True), persistent=False)

    def forward(
        self,
        encode: WindowEncoder,
        *,
        fixed_count: int | None = None,
        is_allowed: Tensor | None = None,
        folds: Tensor | None = None,
    ) -> GlimpseOutput:
        """Run the loop greedily. Each step encodes one batch, of the images that have not stopped.

        Args:
            fixed_count: Take this many glimpses, and ignore the stop and `layout.max_count`.
            is_allowed: The windows that may be visited, [K].
            folds: Each image's fold, for held-out logits on training images, [B].
        """
        glance = encode(None, None)
        evidence, state = self.start_episode(glance, folds)
        window_count = self.windows.shape[0] if is_allowed is None else int(is_allowed.sum())
        step_count = self.layout.max_count if fixed_count is None else fixed_count
        steps = torch.arange(min(step_count, window_count), device=self.windows.device)
        # The loop's state is a flat tuple of tensors, of which these two have several.
        state_length, logits = len(state), self.fusion(state)

        def select_action(state: GlimpseState, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            scores, values, continue_logits = self.score_actions(state, logits, is_allowed)
            # An argmax, unlike a comparison, lets the export's parity check recognize a near tie.
            options = torch.stack([torch.zeros_like(continue_logits), continue_logits], dim=1)
            should_continue = (options.argmax(1) > 0) | (fixed_count is not None)
            return should_continue, scores.argmax(1), values.softmax(1)

        def take_step(
            step: Tensor, is_active: Tensor, indices: Tensor, maps: Tensor, *tensors: Tensor
        ) -> Sequence[Tensor]:
            state, previous = GlimpseState(*tensors[:state_length]), tensors[state_length:]
            patches = encode(self.windows[indices], is_active).feature_map.flatten(1, 2)
            patch_logits = self.window_head(patches, folds)
            window_logits = self.window_head.pool_patches(patch_logits)
            state = state.add_glimpse(indices, window_logits, self.masks)
            logits, is_current = self.fusion(state), is_active[:, None] & (steps == step)
            all_indices = torch.arange(self.windows.shape[0], device=indices.device)
            selection = (indices[:, None] == all_indices).float()
            rows = selection, maps, window_logits, patch_logits, patches
            trajectory = [
                _write_rows(previous[0], logits, is_active[:, None] & (steps >= step)),
                *(_write_rows(*pair, is_current) for pair in zip(previous[1:], rows, strict=True)),
            ]
            should_continue, indices, maps = select_action(state, logits)
            return step + 1, is_active & should_continue, indices, maps, *state, *trajectory

        def has_next_step(step: Tensor, is_active: Tensor, *_: Tensor) -> Tensor:
            return is_active.any() & (step < steps.shape[0])

        trajectory = self._create_trajectory(logits, glance, steps.shape[0])
        if steps.shape[0]:
            initial = steps.new_zeros(()), *select_action(state, logits), *state, *trajectory
            final = run_while_loop(has_next_step, take_step, *initial)
            trajectory = Trajectory(*final[-len(trajectory) :])
        trajectory = trajectory._replace(logits=torch.cat([logits[:, None], trajectory.logits], 1))
        return GlimpseOutput(glance, evidence, trajectory, trajectory.selections @ self.windows)

    def with_max_count(self, count: int) -> Self:
        """Return a copy that shares the weights, and has a budget of `count` glimpses."""
        network = copy(self)
        network.layout = replace(self.layout, max_count=count)
        return network

    def start_episode(
        self, glance: BackboneOutput, folds: Tensor | None = None
    ) -> tuple[Evidence, GlimpseState]:
        with torch.no_grad():
            evidence = self.glance_head(glance.feature_map, glance.embedding, folds)
            patches = self.glance_head.patch_standardizer(glance.feature_map.flatten(1, 2))
        logits, saliency = evidence.pool_globally(), self.policy.compute_saliency(patches)
        is_visited = logits.new_zeros(logits.shape[0], self.windows.shape[0], dtype=torch.bool)
        initial_values = torch.zeros_like(logits), torch.ones_like(saliency), is_visited
        return evidence, GlimpseState(logits, evidence.spatial_softmax, saliency, *initial_values)

    def score_actions(
        self, state: GlimpseState, logits: Tensor, is_allowed: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return window scores [B, K], patch values [B, N] and the logit to continue [B]."""
        scores, values = self.policy(state, logits, self.windows, self.masks)
        scores = scores.masked_fill(state.is_visited, -1e4)
        continue_logits = self.stop(state, logits, scores.amax(1).clamp(min=-100))
        if is_allowed is not None:
            scores = scores.masked_fill(~is_allowed, -2e4)
        return scores, values, continue_logits

    def _create_trajectory(self, logits: Tensor, glance: BackboneOutput, count: int) -> Trajectory:
        """Return `count` steps that are not taken. Its `logits` lack the glance's entry."""
        (batch_size, class_count), channels = logits.shape, glance.feature_map.shape[3]
        patch_count = self.glimpse_grid[0] * self.glimpse_grid[1]
        shapes: list[tuple[int, ...]] = [(size,) for size in (*self.masks.shape, class_count)]
        shapes += [(patch_count, class_count), (patch_count, channels)]
        zeros = (logits.new_zeros(batch_size, count, *shape) for shape in shapes)
        return Trajectory(logits[:, None].repeat(1, count, 1), *zeros)


def get_taken_mask[Array: (Tensor, NDArray[Any])](windows: Array) -> Array:
    """Return which of `windows` [..., T, 4] precede the stop, [..., T]. The others are zero."""
    return windows[..., 2] > 0


def create_glimpse_network(
    backbone: Backbone, layout: GlimpseLayout, class_count: int, fold_count: int, kind: PolicyKind
) -> GlimpseNetwork:
    """Return an untrained network. Raise if `backbone` cannot take the sizes of `layout`."""
    sizes = layout.glance_size, (layout.glimpse_size, layout.glimpse_size)
    glance_shape, glimpse_shape = map(backbone.infer_map_shape, sizes)
    network = GlimpseNetwork(layout, glance_shape, glimpse_shape[:2], class_count, fold_count, kind)
    return network.to(backbone.device).eval()


def _write_rows(steps: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
    """Return `steps` [B, T, ...] with `rows` [B, ...] where `mask` [B, T] is True."""
    return rows[:, None].where(mask[(..., *[None] * (rows.ndim - 1))], steps)
