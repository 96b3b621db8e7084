"""The default attention policy: a low-resolution glance, then a glimpse at a chosen window.

It differs from RAP, whose map reweights features. Here the map selects a crop of the image:

    map       = softmax(log saliency + W_s embedding)
    logit_k   = 10 * (mass of the map in window k - 0.7 * area of window k) + W_b embedding
    embedding = mean of the glimpses' embeddings + glance_share * the glance's embedding
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn import functional

from foveate.nn.attention_policy import AttentionPolicy, Rollout
from foveate.nn.glimpse_policy import PolicyKind
from foveate.nn.halves import Halves, Images
from foveate.nn.layers import create_zero_linear
from foveate.ops.boxes import compute_box_areas, make_size_tensor
from foveate.ops.regions import compute_pooling_weights, get_patch_centers

_MAX_UPSCALE = 2.0  # Only a window that is the whole image is upscaled by more.
_MIN_WINDOW_SIZE = 0.2
_AREA_PENALTY = 0.7
_LOGIT_SCALE = 10.0


class Glance(NamedTuple):
    """The outputs of the low-resolution pass on B images, computed or read from a cache.

    Attributes:
        embeddings: The embeddings of the whole images, [B, D].
        saliency: The backbone's saliency maps, [B, H, W].
        windows: The candidate windows, [B, K, 4]. The first is the same for every image.
        embed_window_indices: Maps a window index for each image, [B], to embeddings [B, D].
    """

    embeddings: Tensor
    saliency: Tensor
    windows: Tensor
    embed_window_indices: Callable[[Tensor], Tensor]


def select_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[b, indices[b]]` for each b, from `values` [B, K, ...] and `indices` [B]."""
    return values[torch.arange(indices.shape[0], device=indices.device), indices]


class SecondLook(AttentionPolicy):
    """A categorical policy over candidate windows around the backbone's salient patches.

    Args:
        width: The embedding size D.
        grid: The height and width of the glance's feature map.
        glance_size: The input size of the glance, in pixels.
        size: The input size of a glimpse, in pixels.
        window_radii: The half-size of each window, in standard deviations of the salient patches.
        fixed_window_size: The size of the first, centered window, as a fraction of the image size.
        glance_share: The initial weight of the glance in the embedding.
        kind: The controls `random` and `grid` select a pseudorandom window, and the fixed one.
    """

    differentiable = False

    def __init__(
        self,
        width: int,
        grid: tuple[int, int],
        glance_size: int = 112,
        size: int = 224,
        window_radii: Sequence[float] = (1.6, 2.2, 2.9),
        fixed_window_size: float = 1.0,
        glance_share: float = 0.0,
        kind: PolicyKind = "evidence",
    ) -> None:
        super().__init__()
        self.glance_size, self.size, self.kind = glance_size, size, kind
        self.window_radii, self.fixed_window_size = window_radii, fixed_window_size
        self.saliency_head = create_zero_linear(width, grid[0] * grid[1])
        self.window_head = create_zero_linear(width, 1 + len(window_radii))
        self.glance_share = nn.Parameter(torch.tensor(float(glance_share)))

    @torch.no_grad()
    def precompute_state(self, backbone: Halves, images: Images) -> Glance:
        embeddings, saliency, image_sizes = self.encode_glance(backbone, images)
        windows = self.windows(saliency, image_sizes)

        def embed_window_indices(indices: Tensor) -> Tensor:
            return self.embed_windows(backbone, images, select_rows(windows, indices))

        return Glance(embeddings, saliency, windows, embed_window_indices)

    def encode_glance(self, backbone: Halves, images: Images) -> tuple[Tensor, Tensor, Tensor]:
        """Return the embeddings and saliency of whole `images`, and their (width, height)."""
        full_windows = torch.tensor([0.0, 0, 1, 1]).expand(len(images), 4)
        embeddings, saliency = backbone.encode_windows(images, full_windows, self.glance_size)
        sizes = torch.stack([make_size_tensor(image.shape[2], image.shape[1]) for image in images])
        return embeddings, saliency, sizes.to(saliency.device)

    def embed_windows(self, backbone: Halves, images: Images, windows: Tensor) -> Tensor:
        """Return the embeddings [B, D] of `windows` [B, 4], one from each image."""
        return backbone.encode_windows(images, windows, self.size)[0]

    def rollout(self, backbone: Halves, state: Glance, steps: int, explore: bool) -> Rollout:
        window_count = state.windows.shape[1]
        if steps > window_count:
            raise ValueError(f"steps={steps} must be at most the window count, {window_count}")
        if not steps:
            maps, windows = state.saliency[:, None][:, :0], state.windows[:, :0]
            return Rollout(state.embeddings[:, None], maps, windows, windows[..., 0])
        embeddings, glimpse_embeddings, step_outputs = [state.embeddings], [], []
        is_visited = torch.zeros_like(state.windows[..., 0], dtype=torch.bool)
        window_indices = torch.arange(window_count, device=is_visited.device)
        for _ in range(steps):
            attention_map, logits = self._score_windows(state, embeddings[-1].detach())
            logits = logits.masked_fill(is_visited, -torch.inf)
            # Validating the arguments would synchronize with the device, and cannot be exported.
            distribution = Categorical(logits=logits, validate_args=False)
            action = distribution.sample() if explore else logits.argmax(1)
            is_visited = is_visited | (action.unsqueeze(1) == window_indices)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not explore):
                glimpse_embeddings.append(state.embed_window_indices(action))
            mean_embedding = torch.stack(glimpse_embeddings).mean(0)
            embeddings.append(mean_embedding + self.glance_share * state.embeddings)
            window = select_rows(state.windows, action)
            step_outputs.append((attention_map, window, distribution.log_prob(action)))
        return Rollout(*(torch.stack(x, 1) for x in (embeddings, *zip(*step_outputs, strict=True))))

    def _score_windows(self, glance: Glance, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the attention map [B, H, W], and a logit for each window [B, K]."""
        embeddings = functional.normalize(embeddings)
        map_height, map_width = glance.saliency.shape[1:]
        attention = (glance.saliency.flatten(1).log() + self.saliency_head(embeddings)).softmax(1)
        weights = compute_pooling_weights(glance.windows, map_height, map_width)[:, :, 0]
        density = map_height * map_width * (weights @ attention.unsqueeze(-1)).squeeze(-1)
        scores = compute_box_areas(glance.windows) * (density - _AREA_PENALTY)
        logits = _LOGIT_SCALE * scores + self.window_head(embeddings)
        if self.kind == "random":  # An embedding's low digits are independent of the batch.
            logits = 0 * logits + (1000 * embeddings[:, : logits.shape[1]]) % 1
        elif self.kind == "grid":
            logits = 0 * logits - _LOGIT_SCALE * torch.arange(logits.shape[1]).to(logits)
        return attention.unflatten(1, (map_height, map_width)), logits

    def windows(self, saliency: Tensor, image_sizes: Tensor) -> Tensor:
        """Return the candidate windows [B, K, 4] in images of `image_sizes` [B, 2].

        The first is the fixed window. The others enclose the patches of above-average `saliency`.
        """
        batch_size, map_height, map_width = saliency.shape
        patch_centers = get_patch_centers(map_height, map_width, saliency.device)
        weights = (saliency.flatten(1) - 1 / len(patch_centers)).clamp(min=1e-9).unsqueeze(-1)
        weights = weights / weights.sum(1, keepdim=True)
        centers = (weights * patch_centers).sum(1, keepdim=True)
        within_patch_variance = patch_centers.new_tensor([map_width, map_height]) ** -2 / 12
        variances = (weights * (patch_centers - centers).square()).sum(1) + within_patch_variance
        pixel_stds = (variances * image_sizes.square()).mean(-1, keepdim=True).sqrt()
        pixel_sizes = 2 * pixel_stds * pixel_stds.new_tensor(self.window_radii)
        pixel_sizes = pixel_sizes.clamp(min=self.size / _MAX_UPSCALE)
        sizes = pixel_sizes.unsqueeze(-1) / image_sizes.unsqueeze(1)  # [B, K - 1, 2]
        half_sizes = sizes.clamp(_MIN_WINDOW_SIZE, 1.0) / 2
        centers = centers.clamp(half_sizes, 1 - half_sizes)
        square_windows = torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)
        signs = patch_centers.new_tensor([-1, -1, 1, 1]).expand(batch_size, 1, 4)
        return torch.cat([0.5 + self.fixed_window_size / 2 * signs, square_windows], dim=1)
