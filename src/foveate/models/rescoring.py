"""The default duplicate removal network in ONNX Runtime, with bundled graphs for the presets."""

from functools import cached_property
from pathlib import Path

import onnx
import torch

from foveate.models.runtime import GRAPH_DIRECTORY, OnnxModule
from foveate.models.tracing import InputSpec
from foveate.nn.rescoring_network import RescoringNetwork

_MAX_EAGER_CALLS = 5000  # An export takes about as long as ONNX Runtime saves in this many calls.


class OnnxRescoringNetwork(OnnxModule):
    """Runs the network's many small operations in one call.

    The rule, the class count and all widths are in the weights, so one graph serves every network
    of the same `architecture`.
    """

    module: RescoringNetwork

    def __init__(self, network: RescoringNetwork, appearance_width: int) -> None:
        candidate_inputs = torch.ones(2, 7, 4), torch.ones(2, 7), torch.arange(7).repeat(2, 1)
        selected_inputs = torch.arange(5).repeat(2, 1), torch.ones(2, 5, appearance_width)
        inputs = [
            *(InputSpec(example, {0: "sets", 1: "candidates"}) for example in candidate_inputs),
            *(InputSpec(example, {0: "sets", 1: "selected"}) for example in selected_inputs),
        ]
        super().__init__(network, inputs, thread_count=1, max_eager_calls=_MAX_EAGER_CALLS)

    @cached_property
    def bundled_path(self) -> Path:
        return GRAPH_DIRECTORY / f"rescoring-{self.module.architecture}.onnx.gz"

    def _build_model(self, graph: bytes) -> onnx.ModelProto:
        model = super()._build_model(graph)
        model.graph.input[-1].type.tensor_type.shape.dim[2].dim_param = "appearance"
        model.graph.output[0].type.tensor_type.shape.dim[2].dim_param = "thresholds"
        return model
