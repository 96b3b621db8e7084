"""ONNX Runtime sessions: their options, their threads, and their behavior across a fork."""

import os
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import onnxruntime
import torch
from torch import Tensor

from foveate.console import logger
from foveate.errors import FoveateError, get_first_line

# Sessions by runner and thread count. A session cannot be pickled or forked, unlike a runner.
_SESSIONS: WeakKeyDictionary["OnnxRunner", dict[int, onnxruntime.InferenceSession]]
_SESSIONS = WeakKeyDictionary()


class OnnxRunner(ABC):
    """Runs one ONNX model on the CPU. Its inputs are named `input_0`, `input_1` and so on.

    Attributes:
        has_failed: Whether the model could not be built or run, so that PyTorch has to take over.
    """

    has_failed = False

    @abstractmethod
    def serialize_model(self) -> bytes:
        """Return the model with its weights."""

    def run_sessions(
        self, calls: Sequence[Sequence[Tensor]], thread_count: int | None = None
    ) -> list[list[Tensor]] | None:
        """Return the outputs for each tuple of inputs in `calls`, or None on a failure.

        Calls run concurrently. If there are enough to occupy `thread_count` threads, each has one
        thread, which is faster than multithreading. Otherwise they share a session's thread pool.
        """
        thread_count = thread_count or torch.get_num_threads()
        with self.catch_failure():
            is_saturated = len(calls) >= thread_count
            run_call = partial(_run_session, self._get_session(1 if is_saturated else thread_count))
            if len(calls) == 1 or thread_count == 1:
                return list(map(run_call, calls))
            with ThreadPoolExecutor(thread_count) as pool:
                return list(pool.map(run_call, calls))
        return None

    @contextmanager
    def catch_failure(self) -> Iterator[None]:
        """Convert an error of the exporter or of ONNX Runtime to a warning and `has_failed`."""
        try:
            yield
        except FoveateError:
            raise
        except Exception as error:  # Their errors have no common base.
            self.has_failed, cause = True, get_first_line(error)
            logger.warning(
                f"ONNX Runtime cannot run this network, so PyTorch runs it in float ({cause})."
            )

    def _get_session(self, thread_count: int) -> onnxruntime.InferenceSession:
        sessions = _SESSIONS.setdefault(self, {})
        if thread_count not in sessions:
            sessions[thread_count] = create_session(self.serialize_model(), thread_count)
        return sessions[thread_count]


def create_session(model: bytes | Path, thread_count: int) -> onnxruntime.InferenceSession:
    options = _create_options(thread_count)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def optimize_model(model: bytes) -> bytes:
    """Apply the optimizations that are independent of the CPU, which shortens `create_session`."""
    options = _create_options(thread_count=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(path := Path(directory, "model.onnx"))
        onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return path.read_bytes()


def create_fork_safe_lock() -> AbstractContextManager[object]:
    """Return a reentrant lock that a fork waits for, so that no child inherits it locked."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


def _create_options(thread_count: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 4
    options.enable_mem_pattern = False  # It plans memory for each shape, and shapes rarely recur.
    # Idle threads would otherwise spin on the cores that PyTorch and the decoders need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _run_session(session: onnxruntime.InferenceSession, inputs: Sequence[Tensor]) -> list[Tensor]:
    feed = {f"input_{index}": tensor.numpy(force=True) for index, tensor in enumerate(inputs)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


# A child process inherits thread pools without their threads, and would wait for those forever.
# Sessions are closed before a fork and reopened on demand. OpenMP's pool cannot be closed, so the
# child computes on one thread, which bypasses it, as a DataLoader worker does.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_SESSIONS.clear, after_in_child=lambda: torch.set_num_threads(1))
