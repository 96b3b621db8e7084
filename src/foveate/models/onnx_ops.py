"""ONNX translations that replace or complete those of PyTorch's exporter."""

import math
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset20

op: Any = opset20

# `torch.export` cannot express the shape of the crop, so it sees one opaque operator.
torch.library.define("foveate::crop_and_resize", "(Tensor x, Tensor box, int h, int w) -> Tensor")
torch.library.register_fake("foveate::crop_and_resize", lambda x, _, h, w: x.new_empty(1, 3, h, w))


def _resize_bicubic(images: Any, size: Any, *_: Any, **__: Any) -> Any:
    """Match PyTorch's antialiased kernel, including its normalization at the image border."""
    lengths = [op.Reshape(op.Cast(length, to=TensorProto.INT64), [1]) for length in size]
    options = {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1}
    return op.Resize(images, None, None, op.Concat(*lengths, axis=0), axes=[2, 3], **options)


def _apply_convolution(
    images: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    groups: int = 1,
) -> Any:
    """The exporter computes a zero bias, which stops ONNX Runtime from fusing batch norm."""
    strides, pads, dilations = (list(x) * (2 // len(x)) for x in (stride, padding, dilation))
    return op.Conv(
        images, weight, bias, strides=strides, pads=2 * pads, dilations=dilations, group=groups
    )


def _apply_hardswish(values: Any) -> Any:
    """ONNX Runtime cannot load the HardSwish operator inside a loop."""
    return op.Mul(values, op.HardSigmoid(values, alpha=1 / 6))


def _apply_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """With a constant scale, ONNX Runtime fuses the logits into one matrix product."""
    if dropout_p or is_causal or enable_gqa:
        raise NotImplementedError("attention with dropout_p, is_causal or enable_gqa")
    factor, rank = math.sqrt(scale or query.shape[-1] ** -0.5), len(key.shape)
    key = op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2])
    logits = op.MatMul(op.Mul(query, factor), op.Mul(key, factor))
    if attn_mask is None:
        return op.MatMul(op.Softmax(logits), value)
    if attn_mask.dtype == TensorProto.BOOL:
        attn_mask = op.Where(attn_mask, 0.0, -math.inf)
    weights = op.Softmax(op.Add(logits, attn_mask))
    return op.MatMul(op.Where(op.IsNaN(weights), 0.0, weights), value)  # Fully masked rows.


def _crop_and_resize(image: Any, box: Any, height: int, width: int) -> Any:
    crop = op.Slice(image, op.Slice(box, [0], [2]), op.Slice(box, [2], [4]), [2, 1])
    return _resize_bicubic(op.Unsqueeze(crop, [0]), [height, width])


def _sort_stable(values: Any, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK is always stable."""
    return op.TopK(values, op.Gather(op.Shape(values), [dim]), axis=dim, largest=int(descending))


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.sort.stable: _sort_stable,
    torch.ops.foveate.crop_and_resize.default: _crop_and_resize,
    torch.ops.aten.scaled_dot_product_attention.default: _apply_attention,
    torch.ops.aten._upsample_bicubic2d_aa.default: _resize_bicubic,
    torch.ops.aten.conv2d.default: _apply_convolution,
    torch.ops.aten.hardswish.default: _apply_hardswish,
}
