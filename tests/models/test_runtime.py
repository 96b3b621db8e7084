import os

import pytest
import torch
from torch import nn

from foveate.models import runtime
from foveate.models.runtime import OnnxModule
from foveate.models.tracing import InputSpec

pytestmark = pytest.mark.usefixtures("empty_cache")
INPUTS = [InputSpec(torch.zeros(2, 4), {0: "row_count"})]


class DataDependentBranch(nn.Module):
    def forward(self, values):
        return values if values.sum() > 0 else -values


class IgnoresSecondInput(nn.Module):
    def forward(self, values, ignored):
        return 2 * values


@pytest.fixture
def exports(monkeypatch):
    modules, export_graph = [], runtime.export_graph

    def record_export(module, inputs):
        modules.append(module)
        return export_graph(module, inputs)

    monkeypatch.setattr(runtime, "export_graph", record_export)
    return modules


def test_cached_graph_serves_other_weights_and_any_row_count(exports):
    for module in (nn.Linear(4, 3), nn.Linear(4, 3)):
        onnx_module, batches = OnnxModule(module, INPUTS), [torch.randn(n, 4) for n in (0, 1, 7)]
        outputs = onnx_module.run_calls([batch] for batch in batches)
        torch.testing.assert_close(outputs, [[module(batch)] for batch in batches])
        assert onnx_module.prepare_graph(export=False)
    assert len(exports) == 1
    assert not OnnxModule(module, INPUTS, cache_key="other").prepare_graph(export=False)


def test_export_is_deferred_by_eager_call_count(exports):
    module = OnnxModule(nn.Linear(4, 3), INPUTS, max_eager_calls=2)
    for expected_count in (0, 0, 1, 1):
        module(torch.randn(3, 4))
        assert len(exports) == expected_count


def test_unused_input_is_accepted():
    module, values = OnnxModule(IgnoresSecondInput(), 2 * INPUTS), torch.ones(3, 4)
    assert torch.equal(module(values, values)[0], 2 * values)
    assert module.prepare_graph()


def test_export_failure_falls_back_to_pytorch_with_one_warning(monkeypatch, exports, capfd):
    warnings, module = [], OnnxModule(DataDependentBranch(), INPUTS)
    monkeypatch.setattr("foveate.console.logger.warning", warnings.append)
    for sign in (1, -1):
        assert torch.equal(module(sign * torch.ones(3, 4))[0], torch.ones(3, 4))
    assert (len(warnings), len(exports)) == (1, 1)
    assert capfd.readouterr() == ("", "")


def test_cached_graph_is_stale_after_an_upgrade_with_fixed_timestamps(monkeypatch, tmp_path):
    def create_module(release):
        path = tmp_path / release / "models" / "runtime.py"
        path.parent.mkdir(parents=True)
        path.write_text(f"# {release}")
        os.utime(path, (0, 0))
        monkeypatch.setattr(runtime, "__file__", str(path))
        return OnnxModule(nn.Linear(4, 3), INPUTS)

    assert create_module("1.0").prepare_graph()
    assert not create_module("2.0").prepare_graph(export=False)
