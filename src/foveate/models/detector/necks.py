"""Detector necks, which compute feature maps from images and pool a feature vector per box."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from timm.layers import freeze_batch_norm_2d
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops
from torchvision.ops import Conv2dNormActivation
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from foveate.errors import FoveateError
from foveate.models.backbone import Backbone
from foveate.models.multi_layer import GRID_STRIDE
from foveate.nn.layers import Standardizer
from foveate.ops.boxes import shift_box_edges
from foveate.ops.roi_align import align_regions

_CONTEXT_FRACTION = 0.15
_FINE_BINS, _COARSE_BINS = 7, 3
_NECK_CHANNELS = 256


class DetectorInput(NamedTuple):
    """A batch whose height and width are multiples of 32.

    Attributes:
        images: RGB in 0..255, [B, H, W, 3].
        feature_map: The features of a frozen backbone, [B, H / 16, W / 16, D].
        mask: [B, H, W, 1], false for padding. None if there is no padding.
    """

    images: Tensor
    feature_map: Tensor | None = None
    mask: Tensor | None = None


class FeatureMaps(NamedTuple):
    """Each map is [B, C, h, w]. `image_size` is the input's height and width."""

    proposal_maps: list[Tensor]
    region_maps: list[Tensor]
    image_size: tuple[int, int]


class Neck(nn.Module, ABC):
    """The base class of the necks.

    `channels` and `strides` describe the proposal maps. `region_feature_dim` is the length of a
    box's pooled feature vector.
    """

    channels: Sequence[int]
    strides: Sequence[int]
    region_feature_dim: int

    @abstractmethod
    def forward(self, inputs: DetectorInput) -> FeatureMaps: ...

    @abstractmethod
    def pool_regions(self, maps: FeatureMaps, boxes: Tensor) -> Tensor:
        """Return the vectors [B, R, region_feature_dim] of `boxes` [B, R, 4]."""


class PixelFusionNeck(Neck):
    """A neck that fuses frozen features, which identify objects, with a light CNN for edges."""

    channels, strides = (64, 128, 128), (8, 16, 32)
    region_feature_dim = 32 * _FINE_BINS**2 + 128 * _COARSE_BINS**2

    def __init__(self, backbone_channels: int, dropout: float) -> None:
        super().__init__()
        self.standardizer, self.dropout = Standardizer(backbone_channels), nn.Dropout(dropout)
        self.projection = nn.Linear(backbone_channels, 256, bias=False)
        self.activation = nn.Sequential(nn.BatchNorm2d(256), nn.ReLU(inplace=True))
        self.to_stride_16 = nn.Sequential(Conv2dNormActivation(256, 128, 1), _ResidualBlock(128))
        self.to_stride_32 = nn.Sequential(
            Conv2dNormActivation(128, 128, stride=2), _ResidualBlock(128)
        )
        self.fuse_at_stride_16 = _ResidualBlock(128)
        self.pixels_to_stride_4 = nn.Sequential(
            Conv2dNormActivation(3, 16, stride=2), Conv2dNormActivation(16, 32, stride=2)
        )
        self.pixels_to_stride_8 = Conv2dNormActivation(32, 64, stride=2)
        self.upsample_to_stride_8 = nn.Sequential(
            nn.Conv2d(256 + 128, 4 * 64, 1), nn.PixelShuffle(2)
        )
        self.fuse_at_stride_8 = nn.Sequential(
            nn.BatchNorm2d(64), _ResidualBlock(64), _ResidualBlock(64)
        )
        self.upsample_to_stride_4 = nn.Sequential(nn.Conv2d(64, 4 * 32, 1), nn.PixelShuffle(2))
        self.fuse_at_stride_4 = Conv2dNormActivation(32, 32)

    def forward(self, inputs: DetectorInput) -> FeatureMaps:
        images, features, mask = inputs
        assert features is not None
        pixels, features = images / 64 - 2, self.standardizer(features.float())
        if self.training:
            features = features * self.dropout(torch.ones_like(features[:, :1, :1]))
        features = self.projection(features)
        if mask is not None:
            pixels, features = pixels * mask, features * mask[:, ::GRID_STRIDE, ::GRID_STRIDE]
        features = self.activation(features.permute(0, 3, 1, 2))
        map_16 = self.to_stride_16(features)
        map_32 = self.to_stride_32(map_16)
        map_16 = self.fuse_at_stride_16(map_16 + functional.interpolate(map_32, scale_factor=2))
        pixel_features = self.pixels_to_stride_4(pixels.permute(0, 3, 1, 2))
        upsampled_map = self.upsample_to_stride_8(torch.cat([features, map_16], 1))
        map_8 = self.fuse_at_stride_8(upsampled_map + self.pixels_to_stride_8(pixel_features))
        map_4 = self.fuse_at_stride_4(pixel_features + self.upsample_to_stride_4(map_8))
        image_size = images.shape[1], images.shape[2]
        return FeatureMaps([map_8, map_16, map_32], [map_4, map_16], image_size)

    def pool_regions(self, maps: FeatureMaps, boxes: Tensor) -> Tensor:
        # An edge that is too tight shows only in the context beyond it.
        boxes = shift_box_edges(boxes, _CONTEXT_FRACTION * boxes.new_tensor([-1, -1, 1, 1]))
        fine_map, coarse_map = maps.region_maps
        fine_features = align_regions(fine_map, boxes, _FINE_BINS, 4, sampling_ratio=2)
        coarse_features = align_regions(coarse_map, boxes, _COARSE_BINS, 16, sampling_ratio=1)
        return torch.cat([fine_features, coarse_features], dim=2)


class ResNetStages(nn.Module):
    """Returns a ResNet's four stage outputs. The stem, first stage and batch norm are frozen."""

    def __init__(self, name: str, output_stride: int, deformable: bool, pretrained: bool) -> None:
        super().__init__()
        if not name.startswith(("resnet", "resnext", "wide_resnet")) or "v2" in name:
            raise FoveateError(name, "the paper's necks need a ResNet", "Try resnet50.a1_in1k")
        backbone = Backbone(name, tune=True, pretrained=pretrained, output_stride=output_stride)
        network, self.normalize = backbone.network, backbone.normalize
        self.channels = [stage["num_chs"] for stage in network.feature_info[1:]]
        self.network = freeze_batch_norm_2d(network)
        for module in (network.conv1, network.layer1):
            module.requires_grad_(False)
        for block in network.layer4 if deformable else ():
            block.conv2 = _DeformableConv(block.conv2)

    def forward(self, inputs: DetectorInput) -> tuple[list[Tensor], tuple[int, int]]:
        pixels = self.normalize(inputs.images.permute(0, 3, 1, 2))
        if inputs.mask is not None:
            pixels = pixels * inputs.mask.permute(0, 3, 1, 2)
        stages = self.network.forward_intermediates(pixels, indices=4, intermediates_only=True)
        return stages, (pixels.shape[2], pixels.shape[3])


class DilatedNeck(Neck):
    """A neck with proposals from a ResNet's third stage, and regions from its dilated fourth."""

    strides, region_feature_dim = (16,), _NECK_CHANNELS * _FINE_BINS**2

    def __init__(self, name: str, deformable: bool, pretrained: bool) -> None:
        super().__init__()
        self.stages = ResNetStages(name, 16, deformable, pretrained)
        *_, stage_3_channels, stage_4_channels = self.stages.channels
        self.channels = (stage_3_channels,)
        self.reduction = nn.Sequential(nn.Conv2d(stage_4_channels, _NECK_CHANNELS, 1), nn.ReLU())

    def forward(self, inputs: DetectorInput) -> FeatureMaps:
        stages, image_size = self.stages(inputs)
        return FeatureMaps([stages[2]], [self.reduction(stages[3])], image_size)

    def pool_regions(self, maps: FeatureMaps, boxes: Tensor) -> Tensor:
        return align_regions(maps.region_maps[0], boxes, _FINE_BINS, 16, sampling_ratio=2)


class PyramidNeck(Neck):
    strides, channels = (4, 8, 16, 32, 64), (_NECK_CHANNELS,) * 5
    region_feature_dim = _NECK_CHANNELS * _FINE_BINS**2

    def __init__(self, name: str, deformable: bool, pretrained: bool) -> None:
        super().__init__()
        self.stages = ResNetStages(name, 32, deformable, pretrained)
        channels = self.stages.channels
        self.pyramid = ops.FeaturePyramidNetwork(channels, _NECK_CHANNELS, LastLevelMaxPool())
        self.roi_align = ops.MultiScaleRoIAlign(list("2345"), _FINE_BINS, sampling_ratio=2)

    def forward(self, inputs: DetectorInput) -> FeatureMaps:
        stages, image_size = self.stages(inputs)
        levels = list(self.pyramid(dict(zip("2345", stages, strict=True))).values())
        return FeatureMaps(levels, levels[:4], image_size)

    def pool_regions(self, maps: FeatureMaps, boxes: Tensor) -> Tensor:
        levels = dict(zip("2345", maps.region_maps, strict=True))
        regions = self.roi_align(levels, list(boxes), [maps.image_size] * len(boxes))
        return regions.flatten(1).unflatten(0, boxes.shape[:2])


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.residual = Conv2dNormActivation(channels, channels, activation_layer=None)

    def forward(self, features: Tensor) -> Tensor:
        return (features + self.residual(features)).relu_()


class _DeformableConv(nn.Module):
    """A deformable 3 x 3 convolution, initialized to compute the same as `convolution`."""

    def __init__(self, convolution: Any, offset_groups: int = 4) -> None:
        super().__init__()
        options = {name: getattr(convolution, name) for name in ("stride", "padding", "dilation")}
        self.offsets = nn.Conv2d(convolution.in_channels, 2 * 9 * offset_groups, 3, **options)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)
        self.convolution = ops.DeformConv2d(
            convolution.in_channels,
            convolution.out_channels,
            3,
            groups=convolution.groups,
            bias=False,
            **options,
        )
        self.convolution.weight = convolution.weight

    def forward(self, features: Tensor) -> Tensor:
        return self.convolution(features, self.offsets(features))
