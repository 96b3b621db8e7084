"""The flags are global and need no GPU, so these tests run on a CPU too."""

import pytest
import torch

from foveate.engine.determinism import prefer_deterministic_kernels, run_deterministically

CUDA = torch.device("cuda")
DEFAULT, WARN, ERROR = range(3)
get_mode = torch.get_deterministic_debug_mode


@pytest.fixture(autouse=True)
def _restore_environment(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def test_kernels_are_required_in_a_step_preferred_around_it_and_then_restored():
    with prefer_deterministic_kernels(CUDA):
        assert [get_mode(), run_deterministically(get_mode), get_mode()] == [WARN, ERROR, WARN]
    assert get_mode() == DEFAULT


def test_cpu_kernels_are_unchanged():
    with prefer_deterministic_kernels(torch.device("cpu")):
        assert run_deterministically(get_mode) == DEFAULT


def test_operation_without_a_deterministic_kernel_runs_with_one_warning(monkeypatch):
    def put_value():
        return torch.zeros(2).put_(torch.tensor([1]), torch.ones(1)).tolist()

    warnings = []
    monkeypatch.setattr("foveate.console.logger.warning", warnings.append)
    with prefer_deterministic_kernels(CUDA):
        assert [run_deterministically(put_value) for _ in range(2)] == 2 * [[0, 1]]
    assert len(warnings) == 1 and "--resume" in warnings[0]


def test_unrelated_error_is_raised():
    with pytest.raises(RuntimeError, match="size"), prefer_deterministic_kernels(CUDA):
        run_deterministically(lambda: torch.zeros(2) + torch.zeros(3))
    assert get_mode() == DEFAULT
