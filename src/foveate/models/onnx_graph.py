"""Converting a module to an ONNX graph with `torch.export`.

A graph refers to parameters and buffers by name, and `bind_weights` adds their values. It therefore
depends on the architecture alone, and can be cached across changes of the weights.
"""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from foveate.models.hub import suppress_log_warnings
from foveate.models.lazy_submodule import create_lazy_submodules
from foveate.models.precision import disable_bfloat16
from foveate.models.session import create_fork_safe_lock
from foveate.models.tracing import InputSpec, mark_exporting
from foveate.ops.loops import LOOP_DOMAIN

OPSET_VERSION = 20

_EXPORT_LOCK = create_fork_safe_lock()  # The exporter keeps its state in globals.


def export_graph(
    module: nn.Module, inputs: Mapping[str, InputSpec], output_names: Sequence[str] | None = None
) -> onnx.ModelProto:
    """Return the float32 graph of `module`, without the values of its parameters and buffers."""
    from foveate.models.onnx_ops import TRANSLATIONS  # A cached graph saves importing onnxscript.

    examples = tuple(spec.example.clone() for spec in inputs.values())
    axes = [dict.fromkeys(spec.dynamic_axes, torch.export.Dim.DYNAMIC) for spec in inputs.values()]
    create_lazy_submodules(module)
    with (
        _EXPORT_LOCK,
        mark_exporting(),
        warnings.catch_warnings(action="ignore"),
        suppress_log_warnings("torch.onnx"),
        suppress_log_warnings("torch.fx.experimental.symbolic_shapes"),
        redirect_stderr(io.StringIO()),  # On a failure, the exporter prints its partial graph.
        torch.inference_mode(False),  # The caller's modes must not end up in the graph.
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        disable_bfloat16(),
    ):
        program = torch.onnx.export(
            torch.export.export(module.eval(), examples, dynamic_shapes=axes, strict=False),
            input_names=list(inputs),
            output_names=output_names,
            opset_version=OPSET_VERSION,
            custom_translation_table=TRANSLATIONS,
            optimize=False,  # It takes seconds, and ONNX Runtime optimizes the graph anyway.
            verbose=False,
        )
    assert program is not None
    for name in get_weights(module):
        program.model.graph.initializers.pop(name, None)
    model = program.model_proto
    for item in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        del item.metadata_props[:]  # They contain stack traces with local paths.
    _build_loops(model)
    del model.graph.value_info[:]
    for value, spec in zip(model.graph.input, inputs.values(), strict=True):
        for axis, name in spec.dynamic_axes.items():
            value.type.tensor_type.shape.dim[axis].dim_param = name
    return model


def get_weights(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(parameters) | dict(module.named_buffers(remove_duplicate=False))


def bind_weights(model: onnx.ModelProto, weights: Mapping[str, Tensor]) -> onnx.ModelProto:
    """Add the `weights` that `model` uses as initializers, in place."""
    used_names = set(_iterate_input_names(model.graph))
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(tensor.numpy(force=True), name)
        for name, tensor in weights.items()
        if name in used_names
    )
    return model


def copy_nodes(
    nodes: Sequence[onnx.NodeProto], names: Mapping[str, str], prefix: str
) -> list[onnx.NodeProto]:
    """Copy `nodes`, renaming values by `names` and adding `prefix` to their other outputs."""
    names = {name: prefix + name for node in nodes for name in node.output if name} | dict(names)
    return [
        onnx.NodeProto(
            op_type=node.op_type,
            input=[names.get(name, name) for name in node.input],
            output=[names.get(name, name) for name in node.output],
            attribute=node.attribute,
        )
        for node in nodes
    ]


def _iterate_input_names(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _iterate_input_names(attribute.g)


def _build_loops(model: onnx.ModelProto) -> None:
    """Replace each pair of `run_while_loop`'s markers with a Loop, innermost first."""
    values = *model.graph.value_info, *model.graph.output
    dtypes = {value.name: value.type.tensor_type.elem_type for value in values}
    nodes: list[onnx.NodeProto] = []
    begin_indices: list[int] = []
    for node in model.graph.node:
        if node.domain == LOOP_DOMAIN and node.op_type == "End":
            index = begin_indices.pop()
            nodes[index:] = _build_loop(nodes[index], nodes[index + 1 :], node, dtypes)
            continue
        if node.domain == LOOP_DOMAIN:
            begin_indices.append(len(nodes))
        nodes.append(node)
    opsets = [opset for opset in model.opset_import if opset.domain != LOOP_DOMAIN]
    del model.graph.node[:], model.opset_import[:]
    model.graph.node.extend(nodes)
    model.opset_import.extend(opsets)


def _build_loop(
    begin: onnx.NodeProto,
    nodes: Sequence[onnx.NodeProto],
    end: onnx.NodeProto,
    dtypes: Mapping[str, int],
) -> list[onnx.NodeProto]:
    """Return the `nodes` that do not depend on the state, and then a Loop over the others."""
    invariant: list[onnx.NodeProto] = []
    body, varying_names, name = onnx.GraphProto(name=begin.name), set(begin.output), begin.name
    for node in nodes:
        if varying_names.isdisjoint(_iterate_input_names(onnx.GraphProto(node=[node]))):
            invariant.append(node)
        else:
            body.node.append(node)
            varying_names.update(node.output)
    body.input.append(helper.make_tensor_value_info(f"{name}/index", onnx.TensorProto.INT64, []))
    state = [(f"{name}/condition", onnx.TensorProto.BOOL), *((x, dtypes[x]) for x in begin.output)]
    for (previous, dtype), result in zip(state, end.input, strict=True):
        shape: list[int] | None = None if body.output else []  # The condition is a scalar.
        body.node.append(helper.make_node("Identity", [result], [f"{previous}/next"]))
        body.input.append(helper.make_tensor_value_info(previous, dtype, shape))
        body.output.append(helper.make_tensor_value_info(f"{previous}/next", dtype, shape))
    return [*invariant, helper.make_node("Loop", ["", *begin.input], end.output, body=body)]
