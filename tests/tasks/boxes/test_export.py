"""The exported postprocessing equals the eager one, for any number of candidates."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from foveate.models.onnx_graph import bind_weights, export_graph, get_weights
from foveate.models.session import create_session
from foveate.models.tracing import InputSpec
from foveate.nn import Candidates, DuplicateRemoval, Rule
from foveate.tasks.boxes.export import suppress_in_graph
from foveate.tasks.boxes.postprocessing import suppress_duplicates

pytestmark = pytest.mark.slow


class FilterAndSuppress(nn.Module):
    """Like a detector, it passes on a number of candidates that depends on their scores."""

    def __init__(self, postprocessor):
        super().__init__()
        self.postprocessor = postprocessor

    def forward(self, boxes, scores, labels, appearance):
        candidates = Candidates(boxes, scores, labels, appearance)
        selected = candidates.select_rows(candidates.scores >= 0)
        return tuple(suppress_in_graph(self.postprocessor, selected))


def create_candidates(count):
    corners, sizes = 600 * torch.rand(count, 2), 40 + 20 * torch.rand(count, 2)
    boxes = torch.cat([corners, corners + sizes], dim=1)
    return Candidates(boxes, torch.rand(count), torch.randint(3, (count,)), torch.randn(count, 5))


def create_network():
    network = DuplicateRemoval(2, 5, layers=1).eval()
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return network


@pytest.mark.parametrize(
    "create_postprocessor",
    [lambda: Rule(iou=0.5), lambda: Rule(sigma=0.3, voting_iou=0.7), create_network],
    ids=["nms", "soft-nms with voting", "network"],
)
def test_graph_equals_eager_postprocessing(create_postprocessor, monkeypatch):
    for module in ("export", "postprocessing"):
        monkeypatch.setattr(f"foveate.tasks.boxes.{module}.MAX_CANDIDATES", 2500)
    torch.manual_seed(0)
    module = FilterAndSuppress(create_postprocessor())
    example = create_candidates(20)._asdict()
    graph = export_graph(module, {k: InputSpec(x, {0: "count"}) for k, x in example.items()})
    session = create_session(bind_weights(graph, get_weights(module)).SerializeToString(), 1)
    for count in (0, 1, 2, 300, 1024, 1025, 2600):
        candidates = create_candidates(count)
        outputs = session.run(None, {k: x.numpy() for k, x in candidates._asdict().items()})
        actual = [torch.from_numpy(output) for output in outputs]
        [expected] = suppress_duplicates(module.postprocessor, [candidates])
        assert_close(actual[1], expected.scores, atol=1e-4, rtol=0)
        for actual_field, expected_field in zip(actual, expected, strict=True):
            assert_close(
                actual_field[actual[3].argsort()],
                expected_field[expected.indices.argsort()],
                atol=1e-3,
                rtol=1e-4,
            )
