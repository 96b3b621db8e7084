"""A frozen ViT in ONNX Runtime, in float32 or int8."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import onnxruntime
import safetensors.torch
import torch
from torch import Tensor

from foveate.models.network_source import NetworkSource, Normalize
from foveate.models.session import OnnxRunner, optimize_model

if TYPE_CHECKING:
    from foveate.models.transformer_graph import TransformerGraph


class OnnxTransformer(OnnxRunner):
    """Runs a timm `VisionTransformer` on one image per call, from `source.artifacts` if possible.

    Resizing and patch embedding run in ONNX Runtime too: int8 rounding amplifies a difference in
    the last bit, and an exported file has to give the same result.
    """

    def __init__(self, source: NetworkSource, int8: bool) -> None:
        self.source, self.int8 = source, int8
        self._model_name = ["model", int8, onnxruntime.__version__]
        self._is_prepared = False
        self._position_embeddings: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    @cached_property
    def graph(self) -> "TransformerGraph":
        from foveate.models.transformer_graph import TransformerGraph  # It imports onnx.

        return TransformerGraph(self.source.network, Normalize(self.source.info))

    def prepare_model(self) -> bool:
        """Return whether the model is usable, after exporting its graph if that is necessary."""
        if not (self._is_prepared or self.has_failed):
            self._is_prepared = self._model_name in self.source.artifacts
            self.has_failed = not (self._is_prepared or self.graph.prepare_graph())
        return not self.has_failed

    def serialize_model(self) -> bytes:
        return self.source.artifacts.get_or_compute(
            self._model_name, lambda: optimize_model(self.graph.serialize_all_blocks(self.int8))
        )

    def get_position_embeddings(self, grid_size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Return the class and register tokens [1, P, D] and the patch positions [1, h, w, D]."""
        if grid_size not in self._position_embeddings:
            content = self.source.artifacts.get_or_compute(
                ["positions", self.source.image_size, grid_size],
                lambda: safetensors.torch.save(_resample_positions(self.source.network, grid_size)),
            )
            tensors = safetensors.torch.load(content)
            self._position_embeddings[grid_size] = tensors["prefix"], tensors["patches"]
        return self._position_embeddings[grid_size]

    def encode_images(
        self, images: Iterable[Tensor], grid_size: tuple[int, int]
    ) -> tuple[Tensor, Tensor] | None:
        """Return tokens [B, N, D] and the first token's last attention [B, N], or None on failure.

        Each of the uint8 `images` [3, H, W] is resized to `grid_size` patches.
        """
        positions = self.get_position_embeddings(grid_size)
        if not (outputs := self.run_sessions([(image[None], *positions) for image in images])):
            return None
        tokens, attention = zip(*outputs, strict=True)
        return torch.cat(tokens), torch.cat(attention).mean(1)


def _resample_positions(network: Any, grid_size: tuple[int, int]) -> dict[str, Tensor]:
    from timm.layers import resample_abs_pos_embed

    names = "cls_token", "reg_token", "dist_token"
    tokens = [x for name in names if (x := getattr(network, name, None)) is not None]
    prefix = torch.cat([torch.zeros(1, 0, network.embed_dim), *tokens], 1)
    positions, source_size = network.pos_embed, network.patch_embed.grid_size
    if not network.no_embed_class:
        offsets, positions = positions.tensor_split([prefix.shape[1]], 1)
        prefix = prefix + offsets
    positions = resample_abs_pos_embed(positions, list(grid_size), source_size, 0)
    return {"prefix": prefix, "patches": positions.unflatten(1, grid_size).contiguous()}
