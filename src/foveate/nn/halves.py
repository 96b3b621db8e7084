"""A backbone split in two, so that attention can be applied between the halves.

The submodule names `early`, `late` and `transformer` enter the backbone hash that a saved model
stores, so they cannot be renamed by a key migration.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Images = Tensor | Sequence[Tensor]
"""B images, each [3, height, width]."""

_MIN_PATCH_WEIGHT = 1e-3


class Halves(nn.Module, ABC):
    """A split backbone: `front` maps images to patch features, and `back` to an embedding."""

    @abstractmethod
    def front(self, images: Tensor) -> Tensor:
        """Return the features of `images` [B, 3, height, width]."""

    @abstractmethod
    def back(self, features: Tensor, patch_weights: Tensor | None = None) -> Tensor:
        """Return the embeddings [B, D], with the patches scaled by `patch_weights` [B, H, W]."""

    @abstractmethod
    def compute_saliency(self, features: Tensor) -> Tensor:
        """Return the backbone's saliency map, [B, H, W], which sums to one for each image."""

    def encode_windows(self, images: Images, windows: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Return the embeddings and saliency of `windows` [B, 4], resized to `size` x `size`."""
        features = self.front(crop_windows(images, windows, size))
        return self.back(features), self.compute_saliency(features)


class ConvolutionalHalves(Halves):
    """A split CNN. The patch weights multiply the feature map [B, D, H, W] that `front` outputs."""

    def __init__(self, front: nn.Module, back: nn.Module) -> None:
        super().__init__()
        self.early, self.late = front, back

    def front(self, images: Tensor) -> Tensor:
        return self.early(images)

    def back(self, features: Tensor, patch_weights: Tensor | None = None) -> Tensor:
        if patch_weights is not None:
            features = features * patch_weights.unsqueeze(1).to(features.dtype)
        return self.late(features).flatten(1)

    def compute_saliency(self, features: Tensor) -> Tensor:
        mean_squares = features.float().square().mean(1) + 1e-12
        return mean_squares / mean_squares.sum((1, 2), keepdim=True)


class TransformerHalves(Halves):
    """A timm `VisionTransformer` with a class token, split before block `split_index`.

    Images must be square. LayerNorm would undo RAP's product of weights and features, so the log
    of each patch's weight is added to the attention logits of all later blocks instead.
    """

    def __init__(self, transformer: nn.Module, split_index: int = -1) -> None:
        super().__init__()
        self.transformer: Any = transformer
        if self.transformer.cls_token is None:
            raise ValueError("transformer.cls_token is None: use a model with a class token")
        self.split_index = split_index
        self.num_prefix_tokens: Any = transformer.num_prefix_tokens

    def front(self, images: Tensor) -> Tensor:
        transformer = self.transformer
        tokens = transformer.norm_pre(transformer._pos_embed(transformer.patch_embed(images)))
        return transformer.blocks[: self.split_index](tokens)

    def back(self, features: Tensor, patch_weights: Tensor | None = None) -> Tensor:
        bias = None
        if patch_weights is not None:
            log_weights = patch_weights.flatten(1).clamp(min=_MIN_PATCH_WEIGHT).log()
            bias = functional.pad(log_weights, (self.num_prefix_tokens, 0))[:, None, None]
        for block in self.transformer.blocks[self.split_index :]:
            features = block(features, attn_mask=bias)
        return self.transformer.norm(features[:, 0])

    def compute_saliency(self, features: Tensor) -> Tensor:
        """Return the class token's attention in the first block of the back half."""
        block = self.transformer.blocks[self.split_index]
        attention = block.attn
        qkv = attention.qkv(block.norm1(features)).unflatten(-1, (3, attention.num_heads, -1))
        query, keys = attention.q_norm(qkv[:, 0, 0]), attention.k_norm(qkv[:, :, 1])
        logits = attention.scale * (query.unsqueeze(1).float() * keys.float()).sum(-1)
        patch_weights = logits.softmax(1)[:, self.num_prefix_tokens :].mean(-1)
        patch_weights = patch_weights + torch.finfo(logits.dtype).tiny
        grid_size = math.isqrt(patch_weights.shape[1])
        return (patch_weights / patch_weights.sum(1, keepdim=True)).unflatten(
            1, (grid_size, grid_size)
        )


def crop_windows(images: Images, windows: Tensor, size: int) -> Tensor:
    """Crop each image to its normalized box in `windows` [B, 4], as [B, 3, size, size]."""
    crops = []
    for image, (x1, y1, x2, y2) in zip(images, windows.cpu(), strict=True):
        _, height, width = image.shape
        crop = image[None, :, _make_pixel_slice(y1, y2, height), _make_pixel_slice(x1, x2, width)]
        crops.append(functional.interpolate(crop, (size, size), mode="bicubic", antialias=True))
    return torch.cat(crops)


def _make_pixel_slice(start: Tensor, end: Tensor, size: int) -> slice:
    """Convert normalized `start` and `end` coordinates to a slice of at least one pixel."""
    start_pixel = (start * size).round().long().clamp(max=size - 1)
    return slice(start_pixel, (end * size).round().long().maximum(start_pixel + 1))
