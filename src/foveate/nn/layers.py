"""Small layers that the networks share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_MIN_CONVOLUTION_CHANNELS = 512
_MIN_CONVOLUTION_ELEMENTS = 2**16


class Standardizer(nn.Module):
    """Standardizes each channel, so that the learning rate is independent of the backbone."""

    scale: Tensor
    shift: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(channels))
        self.register_buffer("shift", torch.zeros(channels))

    @torch.no_grad()
    def fit(self, features: Tensor) -> None:
        """Estimate the statistics from `features`, [..., D]."""
        std, mean = torch.std_mean(features.flatten(0, -2), dim=0, correction=0)
        # A channel that is almost constant in the sample must not be amplified for other images.
        min_std = 0.1 * std.mean() + 0.01 * mean.abs().mean() + 1e-6
        self.scale.copy_(1 / std.clamp(min=min_std))
        self.shift.copy_(-mean * self.scale)

    def forward(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.shift, features, self.scale)


class OneDnnLinear(nn.Linear):
    """A linear layer that runs large CPU inputs as a 1 x 1 convolution.

    Convolutions use oneDNN, which on AMD processors is up to twice as fast as `torch.matmul`.
    """

    def forward(self, input: Tensor) -> Tensor:
        if (
            not input.is_cpu
            or self.in_features < _MIN_CONVOLUTION_CHANNELS
            or input.numel() < _MIN_CONVOLUTION_ELEMENTS
        ):
            return super().forward(input)
        feature_map = input.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        output = functional.conv2d(feature_map, self.weight[..., None, None], self.bias)
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


def create_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    """Return a zero-initialized linear layer, which adds no noise before it is trained."""
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def create_conv_block(in_channels: int, out_channels: int, **options: Any) -> nn.Module:
    """Return a convolution, batch norm and ReLU. `options` are those of `Conv2dNormActivation`."""
    from torchvision.ops import Conv2dNormActivation

    return Conv2dNormActivation(in_channels, out_channels, **options)
