"""The duplicate removal network in ONNX Runtime."""

import pytest
import torch
from bundled_graphs import RESCORING_ARCHITECTURES
from torch.testing import assert_close

from foveate.nn import Candidates, DuplicateRemoval, Rule
from foveate.tasks.boxes.postprocessing import optimize_for_inference, suppress_duplicates


def create_candidates(count, appearance_width):
    corners, sizes = 100 * torch.rand(count, 2), 40 + 20 * torch.rand(count, 2)
    boxes, appearance = (
        torch.cat([corners, corners + sizes], 1),
        torch.randn(count, appearance_width),
    )
    return Candidates(boxes, torch.rand(count), torch.randint(8, (count,)), appearance)


def assert_runtime_equals_pytorch(removal, export):
    for parameter in removal.eval().parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    optimized = optimize_for_inference(removal)
    images = [create_candidates(count, removal.appearance) for count in (0, 1, 40, 300)]
    images[2].boxes[0] = 7  # A box without area.
    assert optimized.rescorer.network.prepare_graph(export)
    for batch in (images, *([image] for image in images)):
        results = (suppress_duplicates(network, batch) for network in (optimized, removal))
        for actual, expected in zip(*results, strict=True):
            actual, expected = (
                [x[kept.indices.argsort()] for x in kept] for kept in (actual, expected)
            )
            assert_close(actual, expected, atol=1e-3, rtol=1e-4)
    assert optimized.rescorer.network.prepare_graph(
        export=False
    )  # It has not fallen back to PyTorch.


@pytest.mark.parametrize("rule", [Rule(iou=0.5), Rule(sigma=0.1, voting_iou=0.6)], ids=str)
@pytest.mark.parametrize(("layers", "has_appearance"), RESCORING_ARCHITECTURES)
def test_bundled_graph_serves_any_rule_and_widths(layers, has_appearance, rule):
    torch.manual_seed(0)
    options = {"layers": layers, "initial_rule": rule, "thresholds": (0.5, 0.7)}
    removal = DuplicateRemoval(6, 9 * has_appearance, **options)
    assert optimize_for_inference(removal).rescorer.network.bundled_path.exists()
    assert_runtime_equals_pytorch(removal, export=False)


@pytest.mark.parametrize("geometry", ["unary", "none"])
@pytest.mark.slow
def test_other_architecture_is_exported(geometry):
    torch.manual_seed(0)
    assert_runtime_equals_pytorch(DuplicateRemoval(2, 3, geometry=geometry), export=True)


def test_first_calls_do_not_wait_for_an_export():
    optimized = optimize_for_inference(DuplicateRemoval(2, layers=0, refine=False).eval())
    assert len(suppress_duplicates(optimized, [create_candidates(5, 0)])[0].scores)
    assert not optimized.rescorer.network.prepare_graph(export=False)
