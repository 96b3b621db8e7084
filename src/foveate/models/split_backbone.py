"""An adapter from `Backbone` to the `Halves` interface that reinforced attention uses."""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from foveate.models.backbone import Backbone, to_feature_map
from foveate.models.lazy_submodule import create_lazy_submodules, lazy_submodule
from foveate.models.network_source import compute_weights_hash
from foveate.models.precision import round_to_float16
from foveate.nn import SMALL_BACKBONES, ConvolutionalHalves, Halves, TransformerHalves
from foveate.nn.halves import Images


class SplitBackbone(Halves):
    """A backbone split into `front` and `back`, for uint8 RGB images [3, H, W] on any device.

    A CNN's embedding is its average-pooled feature map.

    Args:
        backbone: A backbone created without `image_size`, `stride` or `multi_layer`.
        split_early: Split a ViT before its last quarter, so that the attention weights affect
            several blocks.
    """

    backbone: Backbone

    def __init__(self, backbone: Backbone, split_early: bool = False) -> None:
        super().__init__()
        # Not a submodule: saved models store and hash its weights under the keys of `halves`.
        vars(self)["backbone"] = backbone
        self.normalize, self.split_early = backbone.normalize, split_early
        if backbone.source.is_created:
            create_lazy_submodules(self)
        self.train()

    @lazy_submodule
    def halves(self) -> Halves:
        network = self.backbone.network
        if self.backbone.name in SMALL_BACKBONES:
            return network
        if self._is_transformer:
            split_index = -(len(network.blocks) // 4) if self.split_early else -1
            return TransformerHalves(network, split_index).eval()
        return ConvolutionalHalves(_FeatureMapExtractor(network), nn.AdaptiveAvgPool2d(1))

    @property
    def can_quantize(self) -> bool:
        return self._is_transformer and self.backbone.can_quantize and not self.split_early

    @cached_property
    def weights_hashes(self) -> tuple[str, ...]:
        """The hash of a frozen backbone, as a saved classifier stores it."""
        if self.backbone.is_trainable:
            return ()
        compute_json = self.backbone.source.artifacts.get_or_compute_json
        return (compute_json("halves_hash", lambda: compute_weights_hash(self.halves)),)

    def train(self, mode: bool = True) -> Self:
        return super().train(self.backbone.train(mode).training)

    def front(self, images: Tensor) -> Tensor:
        with self.backbone.autocast():
            return self.halves.front(self.normalize(images))

    def back(self, features: Tensor, patch_weights: Tensor | None = None) -> Tensor:
        with self.backbone.autocast():
            embeddings = self.halves.back(features, patch_weights).float()
        return self._round_if_frozen(embeddings) if patch_weights is None else embeddings

    def compute_saliency(self, features: Tensor) -> Tensor:
        with self.backbone.autocast():
            return self.halves.compute_saliency(features).float()

    def encode_windows(self, images: Images, windows: Tensor, size: int) -> tuple[Tensor, Tensor]:
        feature_map, embeddings, saliency = self.backbone.encode_windows(
            [image.permute(1, 2, 0) for image in images], windows, size, return_saliency=True
        )
        assert saliency is not None
        if self._is_pretrained_cnn:
            embeddings = feature_map.mean((1, 2))
        return self._round_if_frozen(embeddings), saliency

    def round_to_patches(self, size: int) -> int:
        patch_size = self.backbone.patch_size if self._is_transformer else 1
        return patch_size * max(1, round(size / patch_size))

    def infer_shapes(self, size: int) -> tuple[int, tuple[int, int]]:
        """Return the embedding size and the saliency grid size. Raise if `size` is unsupported."""
        grid_length, remainder = divmod(size, self.backbone.patch_size)
        if self.backbone.source.is_deferred and grid_length and not remainder:  # It saves a pass.
            return self.backbone.channels, (grid_length, grid_length)
        remedy = "Make --size a multiple of the patch size, or change --backbone"
        with self.eval().backbone.translate_size_errors(f"{size} px", remedy):
            if self._is_pretrained_cnn:
                self.backbone.validate_feature_map(size, "Choose another --backbone")
            features = self.front(torch.zeros(1, 3, size, size))
            _, height, width = self.compute_saliency(features).shape
            return self.back(features).shape[1], (height, width)

    @property
    def _is_transformer(self) -> bool:
        return self.backbone.info.has_class_token

    @property
    def _is_pretrained_cnn(self) -> bool:
        return not (self._is_transformer or self.backbone.name in SMALL_BACKBONES)

    def _round_if_frozen(self, embeddings: Tensor) -> Tensor:
        """Round to the feature cache's float16, so that a prediction never depends on the cache."""
        return embeddings if self.backbone.is_trainable else round_to_float16(embeddings).float()


class _FeatureMapExtractor(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network

    def forward(self, images: Tensor) -> Tensor:
        features = self.network.forward_features(images)
        return to_feature_map(self.network, features).permute(0, 3, 1, 2)
