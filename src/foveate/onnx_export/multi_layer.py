"""Inserting the graph of a `multi_layer` ViT, which `torch.export` sees as a placeholder node."""

from collections.abc import Iterator

import onnx

from foveate.data.resize import SIZE_DIVISOR
from foveate.models.backbone import Backbone
from foveate.models.multi_layer import MAX_WINDOW_SIZE
from foveate.onnx_export.loops import inline_graph, loop_over_slices

_PLACEHOLDER_DOMAIN = "foveate"


def insert_encoder(model: onnx.ModelProto, backbone: Backbone) -> None:
    """Replace each placeholder node in `model` with the encoder of `backbone`, in place."""
    if not (placeholders := list(_find_placeholders(model.graph))):
        return
    encoder = onnx.compose.add_prefix_graph(backbone.create_encoder_model().graph, "backbone/")
    model.graph.initializer.extend(_pop_matrices(encoder))
    for axis in (3, 2):  # The same windows as in `encode_in_windows`.
        encoder = loop_over_slices(encoder, axis, axis - 1, MAX_WINDOW_SIZE, SIZE_DIVISOR)
    encoder = loop_over_slices(encoder, input_axis=0, output_axis=0)
    for graph, index in reversed(placeholders):
        placeholder = graph.node.pop(index)
        copy = onnx.compose.add_prefix_graph(encoder, f"{placeholder.output[0]}/")
        for node in reversed(inline_graph(copy, placeholder.input[0], [*placeholder.output])):
            graph.node.insert(index, node)
    opsets = [opset for opset in model.opset_import if opset.domain != _PLACEHOLDER_DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(opsets)


def _find_placeholders(graph: onnx.GraphProto) -> Iterator[tuple[onnx.GraphProto, int]]:
    """Yield the graph or loop body that contains each placeholder, and its node index."""
    for index, node in enumerate(graph.node):
        if node.domain == _PLACEHOLDER_DOMAIN:
            yield graph, index
        elif node.op_type == "Loop":
            yield from _find_placeholders(node.attribute[0].g)


def _pop_matrices(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Remove and return the linear layers' weights, so that all copies of `graph` share them.

    The other weights stay in each copy. ONNX Runtime uses another convolution kernel for weights
    from an outer scope, and int8 would amplify the difference in rounding.
    """
    indices = [index for index, tensor in enumerate(graph.initializer) if len(tensor.dims) == 2]
    return [graph.initializer.pop(index) for index in reversed(indices)]
