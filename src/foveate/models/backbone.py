"""The backbone of every task: a batch of uint8 images in, feature maps and embeddings out."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from foveate.errors import FoveateError, get_first_line
from foveate.models.device_memory import BatchSplitter
from foveate.models.lazy_submodule import create_lazy_submodules, lazy_submodule
from foveate.models.multi_layer import GRID_STRIDE, MultiLayerEncoder, encode_in_windows
from foveate.models.network_source import NetworkSource, Normalize, compute_weights_hash
from foveate.models.onnx_transformer import OnnxTransformer
from foveate.models.precision import Precision, autocast_bfloat16, has_fast_bfloat16
from foveate.models.tracing import is_exporting
from foveate.nn import SMALL_BACKBONES, TransformerHalves

if TYPE_CHECKING:
    import onnx

    from foveate.models.runtime import OnnxModule

_SIZE_ERRORS = (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError)


class BackboneOutput(NamedTuple):
    """A backbone's features for a batch, in float32.

    Attributes:
        feature_map: [B, h, w, D].
        embedding: The class token, or the maximum of each channel if there is no class token, [B,
            D].
        saliency: If requested, a distribution over the feature map, [B, h, w]: the class token's
            attention in a ViT's last block, and otherwise the features' energy.
    """

    feature_map: Tensor
    embedding: Tensor
    saliency: Tensor | None = None


class Backbone(nn.Module):
    """A timm network, or one of `SMALL_BACKBONES`, with its normalization, dtype and runtime.

    Args:
        image_size: The size of square inputs, rounded down to whole patches. None accepts any size.
        pretrained: Download the published weights. Pass False if saved weights will be loaded.
        stride: Return the stage with this stride instead of the last.
        multi_layer: Concatenate the feature maps of several layers on a grid of `GRID_STRIDE`.
        patch_stride: With `multi_layer`, the number of pixels that a transformer's patch covers.
        require_feature_map: False accepts a class token as a 1 x 1 map, which saved models may use.
        cpu_bfloat16: Whether the precision float means bfloat16 on a CPU that is fast at it.
        options: Passed to `timm.create_model`.

    Attributes:
        precision: How a CPU runs a ViT. int8 has no effect unless `can_quantize`, and bfloat16 none
            on a CPU that emulates it.
    """

    def __init__(
        self,
        name: str,
        *,
        image_size: int | None = None,
        tune: bool = False,
        pretrained: bool = True,
        stride: int | None = None,
        multi_layer: bool = False,
        patch_stride: int = GRID_STRIDE,
        require_feature_map: bool = True,
        cpu_bfloat16: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        self.name, self.stride = name, stride
        self.precision: Precision = "float"
        self.is_trainable, self.multi_layer, self.options = tune, multi_layer, options
        self.cpu_bfloat16, self.patch_stride = cpu_bfloat16, patch_stride
        self.source = NetworkSource(name, image_size, stride, pretrained, tune, options)
        self.info = self.source.info
        self.image_size = image_size and image_size - image_size % self.patch_size
        self.normalize, self.channels = Normalize(self.info), self.info.channels
        self._onnx_transformers = {x: OnnxTransformer(self.source, int8=x) for x in (False, True)}
        self._batch_splitter = BatchSplitter()
        if self.source.is_created:
            create_lazy_submodules(self)
        self.eval()
        if multi_layer:
            with self.translate_size_errors("any shape", "Choose a ViT or a convolutional network"):
                self.channels = self.multi_layer_encoder(torch.zeros(1, 3, 64, 96)).shape[-1]
        elif (size := self.image_size) is not None and not (self.is_transformer and size):
            with self.translate_size_errors(f"{image_size} px", "Choose another --size"):
                if require_feature_map and not stride:
                    remedy = "Choose another --backbone, or select a stage with backbone.stride"
                    self.validate_feature_map(size, remedy)
                self.channels = self(torch.zeros(1, size, size, 3)).feature_map.shape[-1]

    @lazy_submodule
    def network(self) -> Any:
        return self.source.network.to(self.device)

    @property
    def device(self) -> torch.device:
        return self.normalize.mean.device

    @property
    def is_transformer(self) -> bool:
        return self.info.is_transformer

    @property
    def patch_size(self) -> int:
        return self.info.patch_size

    @property
    def can_quantize(self) -> bool:
        return self.info.has_patch_grid and self.info.has_position_table and not self.is_trainable

    @property
    def uses_int8(self) -> bool:
        """Whether the network runs in int8. False after ONNX Runtime has failed."""
        is_enabled = self.precision == "int8" and self.can_quantize and self.device.type == "cpu"
        if not is_enabled or is_exporting():
            return is_enabled
        if self.multi_layer:
            return self._int8_multi_layer_encoder.prepare_graph()
        return self._onnx_transformers[True].prepare_model()

    @property
    def has_int8_failed(self) -> bool:
        """Whether `precision` is int8, but the network runs in float."""
        return self.precision == "int8" and not self.uses_int8

    @property
    def uses_onnx_float32(self) -> bool:
        """Whether a preset's frozen ViT runs in float32 in ONNX Runtime, which needs no timm."""
        if self.precision == "int8" or self.uses_bfloat16 or self.multi_layer or is_exporting():
            return False
        is_supported = self.source.is_deferred and self.device.type == "cpu"
        return is_supported and self._onnx_transformers[False].prepare_model()

    @property
    def uses_bfloat16(self) -> bool:
        """Whether the network runs under bfloat16 autocast.

        A transformer qualifies because it sums its layers in float32. A frozen CNN does not,
        because its features would lose too much accuracy.
        """
        is_allowed = self.cpu_bfloat16 or self.precision == "bfloat16" or self.device.type != "cpu"
        is_accurate = self.is_transformer or self.is_trainable
        return is_allowed and is_accurate and has_fast_bfloat16(self.device)

    def set_precision(self, setting: Precision | Literal["auto"]) -> None:
        """Set `precision`. A `setting` of auto, which training has yet to resolve, means float."""
        self.precision = "float" if setting == "auto" else setting

    @contextmanager
    def use_precision(self, precision: Precision) -> Iterator[None]:
        previous_precision, self.precision = self.precision, precision
        try:
            yield
        finally:
            self.precision = previous_precision

    def autocast(self) -> AbstractContextManager[object]:
        return autocast_bfloat16(self.device, self.uses_bfloat16)

    def train(self, mode: bool = True) -> Self:
        """Keep a pretrained network in eval mode: small batches would corrupt its statistics."""
        return super().train(mode and self.name in SMALL_BACKBONES)

    def get_batch_size(self, image_size: int) -> int:
        """Return the fastest batch size for `image_size` on the backbone's device.

        On a CPU, that is a batch that fits the caches, or in ONNX Runtime a batch that occupies
        all threads.
        """
        if self.uses_int8 or self.uses_onnx_float32:
            return 4 * torch.get_num_threads()
        pixel_count, max_size = (300_000, 64) if self.device.type == "cpu" else (4_000_000, 256)
        return min(max(1, pixel_count // image_size**2), max_size)

    def get_output_signature(self) -> dict[str, object]:
        """Return everything besides the input that determines the output."""
        return {
            "backbone": self.name,
            "weights": self.compute_weights_hash(),
            "options": [self.image_size, self.stride, self.multi_layer, self.options],
            "patch_stride": self.patch_stride,
            "device": self.device.type,
            "dtype": "int8" if self.uses_int8 else "bfloat16" if self.uses_bfloat16 else "float32",
        } | ({"runtime": "onnxruntime"} if self.uses_onnx_float32 else {})

    def compute_weights_hash(self) -> str:
        if self.is_trainable:
            return compute_weights_hash(self.network)
        return self.source.frozen_weights_hash

    def forward(self, images: Tensor, return_saliency: bool = False) -> BackboneOutput:
        """Encode uint8 RGB `images` [B, H, W, 3], from any device."""
        if is_exporting() or (self.is_trainable and torch.is_grad_enabled()):
            return self._encode_batch(images, return_saliency)  # Chunks would save no memory.

        def encode_chunks(chunk_size: int) -> BackboneOutput:
            outputs = [self._encode_batch(x, return_saliency) for x in images.split(chunk_size)]
            if len(outputs) == 1:
                return outputs[0]
            fields = zip(*outputs, strict=True)
            return BackboneOutput(*(torch.cat(x) for x in fields if x[0] is not None))

        return self._batch_splitter.run_in_chunks(encode_chunks, len(images))

    def encode_windows(
        self,
        images: Tensor | Sequence[Tensor],
        windows: Tensor,
        size: int | tuple[int, int],
        image_indices: Tensor | None = None,
        return_saliency: bool = False,
        precise_resize: bool = False,
    ) -> BackboneOutput:
        """Encode `windows` [N, 4] as one batch, each resized to `size`.

        Args:
            images: uint8 RGB, each [H, W, 3], of any sizes.
            windows: x1, y1, x2, y2, as fractions of the image.
            size: The side of a square, or (height, width), in pixels.
            image_indices: The image of each window, [N]. By default window i is from image i.
            precise_resize: Resize by Pillow, which rounds as an exported graph does. PyTorch is
                faster, but often differs by one level. In int8, ONNX Runtime always resizes.
        """
        height, width = size = (size, size) if isinstance(size, int) else size
        indices = range(len(images)) if image_indices is None else image_indices.tolist()
        sources = [images[index].permute(2, 0, 1) for index in indices]
        pairs = [(x, _to_pixel_box(box, x)) for x, box in zip(sources, windows.cpu(), strict=True)]
        if is_exporting():
            crop_and_resize = torch.ops.foveate.crop_and_resize  # Defined in `onnx_ops`.
            crops = [crop_and_resize(image, box, height, width) for image, box in pairs]
        else:
            crops = [x[:, y1:y2, x1:x2] for x, (x1, y1, x2, y2) in pairs]
            grid_size = height // self.patch_size, width // self.patch_size
            if self.uses_int8 and (
                output := self._encode_in_onnx(crops, grid_size, return_saliency)
            ):
                return output
            crops = [_resize_crop(crop, size, precise_resize)[None] for crop in crops]
        return self(torch.cat(crops).permute(0, 2, 3, 1), return_saliency)

    def prepare_input_size(self, size: tuple[int, int]) -> None:
        """Cache the int8 position embeddings of (height, width), as constants for an export."""
        if self.uses_int8:
            grid_size = size[0] // self.patch_size, size[1] // self.patch_size
            self._onnx_transformers[True].get_position_embeddings(grid_size)

    def create_encoder_model(self) -> "onnx.ModelProto":
        """Return `multi_layer_encoder` for one image, in int8 if prediction uses int8."""
        return self.multi_layer_encoder.create_onnx_module(self.uses_int8).create_model()

    def infer_map_shape(self, size: tuple[int, int]) -> tuple[int, int, int]:
        """Return the feature map's height, width and channels for an input of (height, width)."""
        height, width = size
        if self.info.has_patch_grid and not self.stride:  # It saves a pass, when a model is loaded.
            return height // self.patch_size, width // self.patch_size, self.channels
        with self.translate_size_errors(f"{width} x {height} px", "Choose another --backbone"):
            _, height, width, channels = self(torch.zeros(1, *size, 3)).feature_map.shape
        return height, width, channels

    @contextmanager
    def translate_size_errors(self, size_text: str, remedy: str) -> Iterator[None]:
        """Convert timm's errors for an unsupported input size to a `FoveateError`."""
        try:
            with torch.no_grad():
                yield
        except _SIZE_ERRORS as error:
            cause = f"cannot take images of {size_text} ({get_first_line(error)})"
            raise FoveateError(self.name, cause, remedy) from error

    def validate_feature_map(self, image_size: int, remedy: str) -> None:
        """Raise unless `forward_features` returns a 4D map or one token per grid position.

        A token count cannot distinguish a 1 x 1 map from a class token, so the grid is compared
        with that of the last stage.
        """
        images = torch.zeros(1, 3, image_size, image_size, device=self.device)
        output = self.network.forward_features(images)
        if not isinstance(output, Tensor):
            output_text = f"{len(output)} tensors"
        elif output.ndim == 4:
            return
        else:
            [stage] = self.network.forward_intermediates(images, indices=1, intermediates_only=True)
            height, width = grid_size = stage.shape[2:]
            if output.ndim == 3 and to_feature_map(self.network, output).shape[1:3] == grid_size:
                return
            output_text = f"shape {list(output.shape)} for a {height} x {width} grid"
        cause = f"has no final feature map (forward_features returns {output_text})"
        raise FoveateError(self.name, cause, remedy)

    @cached_property
    def multi_layer_encoder(self) -> MultiLayerEncoder:
        return MultiLayerEncoder(self.network, self.normalize, self.patch_stride)

    @cached_property
    def _int8_multi_layer_encoder(self) -> "OnnxModule":
        return self.multi_layer_encoder.create_onnx_module(int8=True)

    @cached_property
    def _onnx_multi_layer_encoder(self) -> "OnnxModule | None":
        """The encoder in ONNX Runtime, or None unless it is frozen and its graph is bundled.

        ONNX Runtime halves a light CNN's time, but only a long run would amortize an export.
        """
        onnx_module = self.multi_layer_encoder.create_onnx_module()
        return onnx_module if not self.is_trainable and onnx_module.bundled_path.exists() else None

    def _encode_batch(self, images: Tensor, return_saliency: bool) -> BackboneOutput:
        images = images.permute(0, 3, 1, 2)
        if self.multi_layer:
            return _create_output(self._encode_multi_layer(images), None, return_saliency)
        grid_size = images.shape[2] // self.patch_size, images.shape[3] // self.patch_size
        if self.uses_int8 and is_exporting():
            return self._trace_int8(images, grid_size, return_saliency)
        uses_onnx = self.uses_int8 or (self.uses_onnx_float32 and images.dtype == torch.uint8)
        if uses_onnx and (output := self._encode_in_onnx(images, grid_size, return_saliency)):
            return output
        images, network = self.normalize(images), self.network
        with self.autocast():
            if self.name in SMALL_BACKBONES:
                features = network.front(images)
                feature_map = features.permute(0, 2, 3, 1)
                return _create_output(feature_map, network.back(features), return_saliency)
            if return_saliency and self.is_transformer and network.cls_token is not None:
                return self._run_last_block(TransformerHalves(network).front(images), grid_size)
            features = network(images)[0] if self.stride else network.forward_features(images)
        return self._split_features(features, grid_size, return_saliency)

    def _encode_in_onnx(
        self, images: Tensor | list[Tensor], grid_size: tuple[int, int], return_saliency: bool
    ) -> BackboneOutput | None:
        transformer = self._onnx_transformers[self.precision == "int8"]
        if not (outputs := transformer.encode_images(images, grid_size)):
            return None
        (tokens, attention), prefix_count = outputs, self.info.prefix_token_count
        output = self._split_features(tokens, grid_size, return_saliency)
        if not (return_saliency and self.info.has_class_token):
            return output
        weights = attention[:, prefix_count:] + torch.finfo().tiny
        return output._replace(saliency=(weights / weights.sum(1, True)).unflatten(1, grid_size))

    def _trace_int8(
        self, images: Tensor, grid_size: tuple[int, int], return_saliency: bool
    ) -> BackboneOutput:
        """Run the float layers that `quantize_graph` converts, as `OnnxTransformer` runs them."""
        from foveate.models.transformer_graph import embed_patches

        positions = self._onnx_transformers[True].get_position_embeddings(grid_size)
        tokens = embed_patches(self.network, self.normalize(images), *positions)
        return self._run_last_block(self.network.blocks[:-1](tokens), grid_size, return_saliency)

    def _run_last_block(
        self, tokens: Tensor, grid_size: tuple[int, int], return_saliency: bool = True
    ) -> BackboneOutput:
        features = self.network.norm(self.network.blocks[-1](tokens))
        output = self._split_features(features, grid_size, return_saliency)
        if not return_saliency or self.network.cls_token is None:
            return output
        saliency = TransformerHalves(self.network).compute_saliency(tokens)
        return output._replace(saliency=saliency.float())

    def _split_features(
        self, features: Tensor, grid_size: tuple[int, int], return_saliency: bool
    ) -> BackboneOutput:
        if self.info.has_patch_grid:
            feature_map = features[:, self.info.prefix_token_count :].unflatten(1, grid_size)
        else:
            feature_map = to_feature_map(self.network, features)
        patch_count = feature_map.shape[1] * feature_map.shape[2]
        has_class_token = features.ndim == 3 and features.shape[1] > patch_count
        class_token = features[:, 0] if has_class_token else None
        return _create_output(feature_map, class_token, return_saliency)

    def _encode_multi_layer(self, images: Tensor) -> Tensor:
        if is_exporting():
            if not self.is_transformer:
                return self.multi_layer_encoder(images)
            # `foveate.onnx_export` replaces this node with a loop over windows.
            shape = images.shape[0], *(x // GRID_STRIDE for x in images.shape[2:]), self.channels
            return torch.onnx.ops.symbolic(
                "foveate::WindowLoop", [images], dtype=torch.float32, shape=shape, version=1
            )
        onnx_module = self._onnx_multi_layer_encoder if self.device.type == "cpu" else None
        onnx_module = self._int8_multi_layer_encoder if self.uses_int8 else onnx_module

        def encode_batch(batch: Tensor) -> Tensor:
            if onnx_module:
                outputs = onnx_module.run_calls([image] for image in batch.split(1))
                return torch.cat([feature_map for [feature_map] in outputs])
            with self.autocast():
                return self.multi_layer_encoder(batch)

        return (
            encode_in_windows(encode_batch, images) if self.is_transformer else encode_batch(images)
        )


def to_feature_map(network: Any, output: Tensor) -> Tensor:
    """Return [B, h, w, D] from a 4D map, or from the tokens [B, N, D] of a square grid."""
    if output.ndim == 4:
        channels_last = getattr(network, "output_fmt", "NCHW") == "NHWC"
        return output if channels_last else output.permute(0, 2, 3, 1)
    # Patch tokens come last, after any class token and registers.
    length = math.isqrt(output.shape[1] - getattr(network, "num_prefix_tokens", 0))
    return output[:, -length * length :].unflatten(1, (length, length))


def _to_pixel_box(window: Tensor, image: Tensor) -> Tensor:
    """Return integer x1, y1, x2, y2 that contain at least one pixel of `image` [3, H, W]."""
    size = torch.stack([torch.full((), image.shape[axis]) for axis in (2, 1)])
    start = (window[:2] * size).round().long().minimum(size - 1)
    return torch.cat([start, (window[2:] * size).round().long().maximum(start + 1)])


def _resize_crop(crop: Tensor, size: tuple[int, int], is_precise: bool) -> Tensor:
    if is_precise:
        image = Image.fromarray(crop.permute(1, 2, 0).numpy(force=True))
        resized_pixels = np.array(image.resize(size[::-1], Image.Resampling.BICUBIC))
        return torch.from_numpy(resized_pixels).permute(2, 0, 1)
    return interpolate(crop[None], size, mode="bicubic", antialias=True)[0]


def _create_output(
    feature_map: Tensor, embedding: Tensor | None, return_saliency: bool
) -> BackboneOutput:
    feature_map, saliency = feature_map.float(), None
    if return_saliency:
        energy = feature_map.square().mean(-1) + 1e-12
        saliency = energy / energy.sum((1, 2), keepdim=True)
    embedding = feature_map.amax((1, 2)) if embedding is None else embedding.float()
    return BackboneOutput(feature_map, embedding, saliency)
