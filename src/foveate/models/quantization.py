"""Running a vision transformer's linear layers in int8, which is faster on most CPUs.

Each token is scaled separately at run time. A ViT's few outlier tokens then do not reduce the other
tokens' precision, no calibration data is needed, and the images of a batch stay independent.
"""

import re
from collections.abc import Mapping

import onnx
import torch
from onnx import helper
from torch import Tensor

from foveate.models.onnx_graph import bind_weights, copy_nodes, get_weights
from foveate.models.runtime import OnnxModule

_LINEAR_WEIGHT = re.compile(r"\bblocks\.\d+\.(\w+\.)*(qkv|proj|fc\d)(_\w+)?\.weight$")  # In timm.
_MAX_WEIGHT = 63  # Larger weights saturate AVX2's sum of two products, unlike on other CPUs.
_INT8_MATMUL = """matmul (input) => (output) {
    last_axis = Constant<value_ints = [-1]>()
    min_scale = Constant<value_float = 1e-6>()
    step = Constant<value_float = 0.007874015748>()
    zero_point = Constant<value = uint8 {128}>()
    magnitudes = Abs(input)
    max_magnitude = ReduceMax(magnitudes, last_axis)
    token_scale = Max(max_magnitude, min_scale)
    scaled = Div(input, token_scale)
    quantized = QuantizeLinear(scaled, step, zero_point)
    sums = MatMulInteger(quantized, weight, zero_point)
    float_sums = Cast<to = 1>(sums)
    product = Mul(float_sums, weight_scale)
    output = Mul(product, token_scale)
}"""


def quantize_graph(model: onnx.ModelProto, weights: Mapping[str, Tensor]) -> onnx.ModelProto:
    """Replace the linear layers of transformer blocks in place, then call `bind_weights`."""
    weights = dict(weights)
    _quantize_nodes(model.graph, weights, {})
    return bind_weights(model, weights)


def fuse_int8_rescaling(model: onnx.ModelProto) -> onnx.ModelProto:
    """Merge each int8 product with its cast and weight scale, in place. The output is unchanged.

    That saves two passes over the product, but needs an operator that only ONNX Runtime has.
    """
    nodes, domain = model.graph.node, "com.microsoft"
    for index in reversed([i for i, x in enumerate(nodes) if x.op_type == "MatMulInteger"]):
        (quantized, weight, zero_point), rescaling = nodes[index].input, nodes[index + 2]
        inputs = [quantized, weight, "unit_scale", rescaling.input[1], zero_point]
        node = helper.make_node("MatMulIntegerToFloat", inputs, rescaling.output, domain=domain)
        nodes[index].CopyFrom(node)
        del nodes[index + 1 : index + 3]
    model.opset_import.append(helper.make_opsetid(domain, 1))
    return bind_weights(model, {"unit_scale": torch.tensor(1.0)})


def _quantize_nodes(
    graph: onnx.GraphProto, weights: dict[str, Tensor], transposed_weights: dict[str, str]
) -> None:
    """Quantize `graph` and the bodies of its loops, and add the int8 tensors to `weights`."""
    int8_nodes, nodes = onnx.parser.parse_graph(_INT8_MATMUL).node, []
    for node in graph.node:
        if node.op_type == "Transpose" and _LINEAR_WEIGHT.search(node.input[0]):
            transposed_weights[node.output[0]] = node.input[0]
        elif node.op_type == "MatMul" and (name := transposed_weights.get(node.input[1])):
            weight = weights[name].detach()
            scale = weight.abs().amax(1).clamp(min=1e-12) / _MAX_WEIGHT
            weights[f"{name}.int8"] = (weight / scale[:, None]).round_().to(torch.int8).T
            weights[f"{name}.scale"] = scale * (1 / 127)
            names = {"input": node.input[0], "output": node.output[0]}
            names |= {"weight": f"{name}.int8", "weight_scale": f"{name}.scale"}
            nodes += copy_nodes(int8_nodes, names, f"{node.output[0]}/")
        else:
            if node.op_type == "Loop":
                _quantize_nodes(node.attribute[0].g, weights, transposed_weights)
                _copy_convolution_weights(node.attribute[0].g, weights)
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _copy_convolution_weights(body: onnx.GraphProto, weights: Mapping[str, Tensor]) -> None:
    """Give a loop's `body` its own convolution weights.

    ONNX Runtime uses another kernel for weights from an outer scope, and int8 would amplify the
    difference in rounding.
    """
    for node in body.node:
        for index, name in enumerate(node.input if node.op_type == "Conv" else ()):
            if name in weights:
                node.input[index] = local_name = f"{node.output[0]}/{name}"
                array = weights[name].numpy(force=True)
                body.initializer.append(onnx.numpy_helper.from_array(array, local_name))


class Int8Module(OnnxModule):
    """Any module that contains a timm transformer, with the blocks' linear layers in int8."""

    def _build_model(self, graph: bytes) -> onnx.ModelProto:
        return quantize_graph(onnx.load_from_string(graph), get_weights(self.module))
