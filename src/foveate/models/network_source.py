"""A backbone's timm network, and what can be known about it without creating it.

Importing timm and creating a ViT take longer than importing torch. For a preset's frozen ViT, all
that ONNX Runtime needs is therefore cached, and a later process creates no network.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveate.cache.artifact_cache import ArtifactCache, hash_source_files
from foveate.models.hub import create_network, find_pinned_weights, is_preset_transformer
from foveate.models.tracing import is_exporting
from foveate.nn import SMALL_BACKBONES

_IMAGENET_STATISTICS = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}


class NetworkInfo(NamedTuple):
    """The properties of a network.

    Attributes:
        mean: With `std`, the statistics of RGB values in 0..255.
        patch_size: 1 for a network without patches.
        has_patch_grid: True for a transformer, unless its tokens come from a CNN.
    """

    mean: list[float]
    std: list[float]
    channels: int
    patch_size: int
    prefix_token_count: int
    is_transformer: bool
    has_patch_grid: bool
    has_class_token: bool
    has_position_table: bool


class Normalize(nn.Module):
    """Standardizes RGB images [B, 3, H, W] in 0..255, on the module's device."""

    def __init__(self, info: NetworkInfo) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(info.mean)[:, None, None], persistent=False)
        self.std = nn.Buffer(torch.tensor(info.std)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if not is_exporting():
            images = images.to(self.mean.device, memory_format=torch.channels_last)
        return (images.float() - self.mean) / self.std


@dataclass(eq=False)
class NetworkSource:
    """Creates a network on first use. The attributes are the arguments of `Backbone`."""

    name: str
    image_size: int | None
    stride: int | None
    pretrained: bool
    is_trainable: bool
    options: Mapping[str, Any]

    @property
    def is_deferred(self) -> bool:
        """Whether this is a preset's frozen ViT, which a run may never have to create."""
        is_published = self.pretrained and not (self.is_trainable or self.stride or self.options)
        return is_published and is_preset_transformer(self.name)

    @property
    def is_created(self) -> bool:
        return "network" in vars(self)

    @cached_property
    def network(self) -> Any:
        # The caller's random state must not depend on whether or when the network is created.
        with torch.random.fork_rng([], enabled=self.is_deferred), torch.inference_mode(False):
            network = self._create_network(self.image_size)
            if self.image_size and (remainder := self.image_size % _get_patch_size(network)):
                network = self._create_network(self.image_size - remainder)  # It would drop them.
        return network.requires_grad_(self.is_trainable).eval()

    @cached_property
    def artifacts(self) -> ArtifactCache:
        """The cache of values that are derived from the weights. It is empty unless deferred."""
        if not (self.is_deferred and (path := find_pinned_weights(self.name))):
            return ArtifactCache(None)
        status, source_hash = path.stat(), hash_source_files(Path(__file__).parent)
        weights = [str(path), status.st_size, status.st_mtime_ns]
        return ArtifactCache({"weights": weights, "source": source_hash})

    @cached_property
    def info(self) -> NetworkInfo:
        return NetworkInfo(*self.artifacts.get_or_compute_json("info", self._describe_network))

    @cached_property
    def frozen_weights_hash(self) -> str:
        return self.artifacts.get_or_compute_json(
            "weights_hash", lambda: compute_weights_hash(self.network)
        )

    def _create_network(self, image_size: int | None) -> Any:
        if self.name in SMALL_BACKBONES and not (image_size or self.stride):
            return SMALL_BACKBONES[self.name]()
        options = {"weight_init": "skip"} if self.is_deferred else self.options
        return create_network(self.name, image_size, self.stride, self.pretrained, **options)

    def _describe_network(self) -> NetworkInfo:
        from timm.layers import PatchEmbed
        from timm.models import VisionTransformer

        network = self.network
        config = getattr(network, "pretrained_cfg", {})
        mean, std = (
            (255 * torch.tensor(config[name]) if config else torch.tensor(default)).tolist()
            for name, default in _IMAGENET_STATISTICS.items()
        )
        is_transformer = isinstance(network, VisionTransformer)
        return NetworkInfo(
            mean,
            std,
            channels=getattr(network, "num_features", 0),
            patch_size=_get_patch_size(network),
            prefix_token_count=getattr(network, "num_prefix_tokens", 0),
            is_transformer=is_transformer,
            has_patch_grid=is_transformer and isinstance(network.patch_embed, PatchEmbed),
            has_class_token=is_transformer and network.cls_token is not None,
            has_position_table=is_transformer and network.pos_embed is not None,
        )


def compute_weights_hash(network: nn.Module) -> str:
    """Return a SHA-256 of the state dict that is the same on any machine."""
    digest = hashlib.sha256()
    for name, weights in sorted(network.state_dict().items()):
        digest.update(name.encode())
        # Position tables are resampled for the image size, and their last bits vary with the CPU.
        if "pos_embed" not in name and "_bias" not in name:
            digest.update(weights.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def _get_patch_size(network: nn.Module) -> int:
    size = getattr(getattr(network, "patch_embed", None), "patch_size", None)
    return size[0] if isinstance(size, tuple) else 1
