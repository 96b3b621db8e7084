"""ONNX loops over slices of an input. `torch.export` would make the slice count a constant."""

import onnx
from onnx import compose, helper, parser

# The same split as `Backbone` uses: the fewest slices of at most `max_size`, in steps of `step`.
_LOOP_PREAMBLE = """before () => () {{
    one = Constant<value_ints = [1]>()
    axes = Constant<value_ints = [{axis}]>()
    step = Constant<value_ints = [{step}]>()
    max_size = Constant<value_ints = [{max_size}]>()
    shape = Shape(full_input)
    size = Gather(shape, axes)
    last_position = Sub(size, one)
    last_index = Div(last_position, max_size)
    slice_count = Add(last_index, one)
    step_count = Div(size, step)
    trip_count = Squeeze(slice_count)
}}"""
_LOOP_BODY = """iteration (int64 index, bool condition) => (bool next_condition) {
    next_condition = Identity(condition)
    scaled_start = Mul(index, step_count)
    scaled_end = Add(scaled_start, step_count)
    start_step = Div(scaled_start, slice_count)
    end_step = Div(scaled_end, slice_count)
    start = Mul(start_step, step)
    end = Mul(end_step, step)
    slice = Slice(full_input, start, end, axes)
}"""


def loop_over_slices(
    graph: onnx.GraphProto, input_axis: int, output_axis: int, max_size: int = 1, step: int = 1
) -> onnx.GraphProto:
    """Apply `graph` to each slice of its only input, and concatenate each of its outputs."""
    slice_graph = _add_prefix(graph, "body/", graph)
    body = parser.parse_graph(_LOOP_BODY)
    body.node.append(helper.make_node("Identity", ["slice"], [slice_graph.input[0].name]))
    body.node.extend(slice_graph.node)
    body.initializer.extend(slice_graph.initializer)
    preamble = _LOOP_PREAMBLE.format(axis=input_axis, step=step, max_size=max_size)
    nodes, concat_nodes = [*parser.parse_graph(preamble).node], []
    loop = helper.make_node("Loop", ["trip_count", ""], [])
    for output in slice_graph.output:
        dtype = output.type.tensor_type.elem_type
        empty_name, previous_name = f"{output.name}/empty", f"{output.name}/previous"
        next_name, final_name = f"{output.name}/extended", f"{output.name}/all"
        concat_name = f"{output.name}/joined"
        nodes.append(helper.make_node("SequenceEmpty", [], [empty_name], dtype=dtype))
        body.input.append(helper.make_tensor_sequence_value_info(previous_name, dtype, None))
        body.node.append(
            helper.make_node("SequenceInsert", [previous_name, output.name], [next_name])
        )
        body.output.append(helper.make_tensor_sequence_value_info(next_name, dtype, None))
        loop.input.append(empty_name)
        loop.output.append(final_name)
        node = helper.make_node("ConcatFromSequence", [final_name], [concat_name], axis=output_axis)
        concat_nodes.append(node)
    loop.attribute.append(helper.make_attribute("body", body))
    inputs = [onnx.ValueInfoProto(name="full_input")]
    outputs = [onnx.ValueInfoProto(name=node.output[0]) for node in concat_nodes]
    loop_graph = helper.make_graph([*nodes, loop, *concat_nodes], graph.name, inputs, outputs)
    loop_graph = _add_prefix(loop_graph, "loop/", slice_graph)
    nodes = inline_graph(loop_graph, graph.input[0].name, [output.name for output in graph.output])
    return helper.make_graph(nodes, graph.name, graph.input, graph.output)


def inline_graph(
    graph: onnx.GraphProto, input_name: str, output_names: list[str]
) -> list[onnx.NodeProto]:
    """Return the nodes of `graph`, reading from `input_name` and writing to `output_names`."""
    outputs = zip(graph.output, output_names, strict=True)
    return [
        helper.make_node("Identity", [input_name], [graph.input[0].name]),
        *graph.node,
        *(helper.make_node("Identity", [output.name], [name]) for output, name in outputs),
    ]


def _add_prefix(graph: onnx.GraphProto, prefix: str, owner: onnx.GraphProto) -> onnx.GraphProto:
    """Return `graph` with `prefix` added to every name.

    `add_prefix_graph` alone misses a nested loop's references to the initializers of `owner`.
    """
    names = {tensor.name: prefix + tensor.name for tensor in owner.initializer}
    return compose.add_prefix_graph(graph, prefix, name_map=names)
