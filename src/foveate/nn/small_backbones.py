"""The backbones that few-shot papers train from scratch, each split before its last stage."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from foveate.nn.halves import ConvolutionalHalves
from foveate.nn.layers import create_conv_block


def create_convnet(depth: int) -> ConvolutionalHalves:
    """Return Conv-4 or Conv-6, split after block 3. Only the first four blocks downsample."""
    blocks = [
        nn.Sequential(
            create_conv_block(64 if index else 3, 64),
            nn.MaxPool2d(2) if index < 4 else nn.Identity(),
        )
        for index in range(depth)
    ]
    return ConvolutionalHalves(nn.Sequential(*blocks[:3]), nn.Sequential(*blocks[3:]))


def create_resnet(stage_depths: Sequence[int]) -> ConvolutionalHalves:
    """Return torchvision's ResNet with `stage_depths` basic blocks."""
    from torchvision.models.resnet import BasicBlock, ResNet

    *front_layers, last_stage, pooling, _ = ResNet(BasicBlock, list(stage_depths)).children()
    return ConvolutionalHalves(nn.Sequential(*front_layers), nn.Sequential(last_stage, pooling))


def create_resnet12() -> ConvolutionalHalves:
    """Return four blocks of three convolutions, for images of about 84 px."""
    stage_channels = pairwise((3, 64, 160, 320, 640))
    *front_blocks, last_block = (_ResNet12Block(*channels) for channels in stage_channels)
    back = nn.Sequential(last_block, nn.AdaptiveAvgPool2d(1))
    return ConvolutionalHalves(nn.Sequential(*front_blocks), back)


SMALL_BACKBONES: dict[str, Callable[[], ConvolutionalHalves]] = {
    "Conv-4": partial(create_convnet, 4),
    "Conv-6": partial(create_convnet, 6),
    "ResNet-10": partial(create_resnet, (1, 1, 1, 1)),
    "ResNet-12": create_resnet12,
    "ResNet-18": partial(create_resnet, (2, 2, 2, 2)),
}


class _ResNet12Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            create_conv_block(in_channels, out_channels),
            create_conv_block(out_channels, out_channels),
            create_conv_block(out_channels, out_channels, activation_layer=None),
        )
        self.shortcut = create_conv_block(
            in_channels, out_channels, kernel_size=1, activation_layer=None
        )
        self.pooling = nn.MaxPool2d(2)

    def forward(self, features: Tensor) -> Tensor:
        return self.pooling((self.residual(features) + self.shortcut(features)).relu())
