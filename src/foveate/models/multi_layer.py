"""The detector's features: a network's feature maps from several layers, on one grid."""

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pixel_unshuffle

from foveate.data.resize import SIZE_DIVISOR
from foveate.models.tracing import InputSpec

if TYPE_CHECKING:
    from foveate.models.runtime import OnnxModule

GRID_STRIDE = 16
"""The stride of the concatenated feature map, in pixels."""

MAX_WINDOW_SIZE = 896
"""A ViT splits larger images into windows, since attention is quadratic in the token count."""


class MultiLayerEncoder(nn.Module):
    """Concatenates the stages of a timm `network` along the channel axis.

    Args:
        patch_stride: A plain transformer's input is resized so that a patch covers this many
            pixels. Above `GRID_STRIDE`, its tokens are upsampled.
    """

    def __init__(
        self, network: Any, normalize: nn.Module, patch_stride: int, antialias: bool = False
    ) -> None:
        super().__init__()
        self.network, self.normalize, self.patch_stride = network, normalize, patch_stride
        self.antialias = antialias or patch_stride > GRID_STRIDE

    def extra_repr(self) -> str:
        """It is part of the name of the ONNX graph."""
        return f"patch_stride={self.patch_stride}" if self.patch_stride != GRID_STRIDE else ""

    def forward(self, images: Tensor) -> Tensor:
        """Return [B, H / 16, W / 16, D] for uint8 `images` [B, 3, H, W]."""
        grid_size = [length // GRID_STRIDE for length in images.shape[2:]]
        strides = [stage["reduction"] for stage in self.network.feature_info]
        encode = self._encode_transformer if len(set(strides)) == 1 else self._encode_pyramid
        feature_maps = encode(self.normalize(images), strides, grid_size)
        return torch.cat([stage.permute(0, 2, 3, 1) for stage in feature_maps], -1)

    def create_onnx_module(self, int8: bool = False) -> "OnnxModule":
        """Return this encoder in ONNX Runtime, for one image per call."""
        from foveate.models.quantization import Int8Module  # These import onnx.
        from foveate.models.runtime import OnnxModule

        inputs = [
            InputSpec(torch.zeros(1, 3, 64, 96, dtype=torch.uint8), {2: "height", 3: "width"})
        ]
        if not int8:
            return OnnxModule(self, inputs)
        # Without antialiasing, ONNX Runtime's bicubic resize takes half as long as a small ViT.
        encoder = type(self)(self.network, self.normalize, self.patch_stride, antialias=True)
        return Int8Module(encoder, inputs, "int8")

    def _encode_transformer(
        self, images: Tensor, strides: list[int], grid_size: list[int]
    ) -> list[Tensor]:
        """Return the output of each quarter of the blocks."""
        if strides[0] != self.patch_stride:
            size = [length // self.patch_stride * strides[0] for length in images.shape[2:]]
            images = interpolate(images, size, mode="bicubic", antialias=self.antialias)
        stages = self._get_stages(images, [len(strides) * x // 4 - 1 for x in (1, 2, 3, 4)])
        if self.patch_stride == GRID_STRIDE:
            return stages
        return [interpolate(stage, grid_size, mode="bilinear") for stage in stages]

    def _encode_pyramid(
        self, images: Tensor, strides: list[int], grid_size: list[int]
    ) -> list[Tensor]:
        """Return the deepest stage at each stride of 8 or more."""
        indices = {stride: index for index, stride in enumerate(strides) if stride >= 8}
        stages = self._get_stages(images, list(indices.values()))
        return [  # Finer maps are folded into the channels, and coarser maps upsampled.
            pixel_unshuffle(stage, GRID_STRIDE // stride)
            if stride <= GRID_STRIDE
            else interpolate(stage, grid_size)
            for stride, stage in zip(indices, stages, strict=True)
        ]

    def _get_stages(self, images: Tensor, indices: list[int]) -> list[Tensor]:
        return self.network.forward_intermediates(
            images, indices=indices, norm=True, intermediates_only=True
        )


def encode_in_windows(encode: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Encode windows of at most `MAX_WINDOW_SIZE` separately, and join their feature maps."""
    heights, widths = map(_compute_window_sizes, images.shape[2:])
    rows = [
        torch.cat([encode(window) for window in strip.split(widths, 3)], 2)
        for strip in images.split(heights, 2)
    ]
    return torch.cat(rows, 1)


def _compute_window_sizes(size: int) -> list[int]:
    """Split `size` evenly into the fewest windows, in multiples of `SIZE_DIVISOR`."""
    window_count, step_count = (size - 1) // MAX_WINDOW_SIZE + 1, size // SIZE_DIVISOR
    bounds = [SIZE_DIVISOR * (step_count * index // window_count) for index in range(window_count)]
    return [end - start for start, end in pairwise([*bounds, size])]
