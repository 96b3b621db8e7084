"""Running a module in ONNX Runtime, whose overhead per operation is lower than PyTorch's."""

import gzip
import hashlib
from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from foveate.cache.artifact_cache import ArtifactCache, hash_source_files
from foveate.models.onnx_graph import bind_weights, export_graph, get_weights
from foveate.models.session import OnnxRunner
from foveate.models.tracing import InputSpec, is_exporting

GRAPH_DIRECTORY = Path(__file__).with_name("graphs")


class OnnxModule(nn.Module, OnnxRunner):
    """Runs `module` in ONNX Runtime on the CPU, or in PyTorch if ONNX Runtime fails.

    Args:
        cache_key: A JSON value for anything that determines the graph other than `repr(module)`,
            the source code and the weight shapes: settings, and tensors that are not parameters or
            buffers.
        thread_count: Threads for one call. The default is PyTorch's count.
        max_eager_calls: Without a cached graph, the number of calls that run in PyTorch before the
            export. An export takes seconds, which a short run would not amortize.
    """

    def __init__(
        self,
        module: nn.Module,
        inputs: Sequence[InputSpec],
        cache_key: object = None,
        *,
        thread_count: int | None = None,
        max_eager_calls: int = 0,
    ) -> None:
        super().__init__()
        self.module, self.cache_key = module, cache_key
        self.inputs = {f"input_{index}": spec for index, spec in enumerate(inputs)}
        self.thread_count, self.remaining_eager_calls = thread_count, max_eager_calls
        self._graph = b""

    @cached_property
    def bundled_path(self) -> Path:
        """The file of this architecture's graph, if the package includes one."""
        digest = hashlib.sha256(repr([self.module, self.cache_key]).encode()).hexdigest()[:16]
        return GRAPH_DIRECTORY / f"{digest}.onnx.gz"

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return self.run_calls([inputs])[0]

    @torch.no_grad()
    def run_calls(self, calls: Iterable[Sequence[Tensor]]) -> list[list[Tensor]]:
        """Return the outputs for each tuple of inputs in `calls`, which run concurrently."""
        calls = list(calls)
        self.remaining_eager_calls -= len(calls)
        is_ready = not is_exporting() and self.prepare_graph(export=self.remaining_eager_calls < 0)
        if is_ready and (session_outputs := self.run_sessions(calls, self.thread_count)):
            return session_outputs
        outputs = (self.module(*call) for call in calls)
        return [[output] if isinstance(output, Tensor) else list(output) for output in outputs]

    def prepare_graph(self, export: bool = True) -> bool:
        """Return whether the graph is ready, after reading it from the cache or exporting it."""
        if not (self._graph or self.has_failed):
            with self.catch_failure():
                self._graph = self.load_graph() if export else self._find_graph() or b""
        return bool(self._graph) and not self.has_failed

    def load_graph(self) -> bytes:
        """Return the serialized graph without weights. A failed export raises."""
        return (
            self._graph
            or self._find_graph()
            or self._graph_cache.get_or_compute(self._graph_name, self._export_graph)
        )

    def create_model(self) -> onnx.ModelProto:
        """Return the model that ONNX Runtime runs, with its weights. A failed export raises."""
        return self._build_model(self.load_graph())

    def serialize_model(self) -> bytes:
        return self.create_model().SerializeToString()

    def _build_model(self, graph: bytes) -> onnx.ModelProto:
        return bind_weights(onnx.load_from_string(graph), get_weights(self.module))

    def _find_graph(self) -> bytes | None:
        if self.bundled_path.exists():
            return gzip.decompress(self.bundled_path.read_bytes())
        return self._graph_cache.get_content(self._graph_name)

    def _export_graph(self) -> bytes:
        # The export replaces the weights with fake tensors, while other threads may be using them.
        return export_graph(deepcopy(self.module), self.inputs).SerializeToString()

    @cached_property
    def _graph_cache(self) -> ArtifactCache:
        source_hash = hash_source_files(Path(__file__).parents[1])
        return ArtifactCache({"graphs": [source_hash, version("torchvision")]})

    @cached_property
    def _graph_name(self) -> object:
        tensors = get_weights(self.module) | {name: x.example for name, x in self.inputs.items()}
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        return [repr(self.module), shapes, self.cache_key]
