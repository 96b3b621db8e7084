"""A deduper as one module, for any number of candidates."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foveate.errors import FoveateError
from foveate.models.tracing import InputSpec
from foveate.nn import Candidates
from foveate.onnx_export.onnx_file import Arrays, OnnxFile
from foveate.onnx_export.parity import compute_row_error, compute_threshold_error
from foveate.onnx_export.wrapper import ExportWrapper
from foveate.ops.nms import MIN_SCORE
from foveate.tasks.boxes.export import require_exportable, suppress_in_graph
from foveate.tasks.dedupe.class_ids import map_class_ids
from foveate.tasks.dedupe.model import Deduper

_TEST_COUNTS = 0, 1, 7, 150, 1100  # 1100 candidates are split into neighborhoods.
_IMAGE_SIZE = 1000


class DeduperExportWrapper(ExportWrapper):
    output_names = "kept_boxes", "kept_scores", "kept_labels", "indices", "kept"

    def __init__(self, model: Deduper) -> None:
        super().__init__()
        if model.extractor:
            cause = "has appearance=true, which cannot be exported"
            raise FoveateError("this model", cause, "Train it with appearance=false")
        self.model, self.label_table = model, model.label_table
        self.postprocessor = require_exportable(model.network or model.nms_comparison.selected.rule)
        self.metadata = {"class_of_label": dict(model.class_id_map.names)}
        self.inputs = {
            name: InputSpec(torch.from_numpy(array), {0: "candidates"})
            for name, array in self._create_candidates(20).items()
        }

    def forward(self, boxes: Tensor, scores: Tensor, class_ids: Tensor) -> tuple[Tensor, ...]:
        labels = map_class_ids(class_ids, self.label_table, len(self.model.classes))
        candidates = Candidates(boxes, scores, labels)
        boxes, scores, _, indices = suppress_in_graph(self.postprocessor, candidates)
        return boxes, scores, class_ids[indices], indices, scores >= self.model.threshold

    def create_test_inputs(self, image_paths: Sequence[Path]) -> Mapping[str, Arrays]:
        if image_paths:
            raise FoveateError("a dedupe model", "is not checked on images", "Omit --check-on")
        return {f"{count} candidates": self._create_candidates(count) for count in _TEST_COUNTS}

    def measure_error(self, file: OnnxFile, test_input: Arrays) -> float:
        *outputs, is_kept = file.run(test_input).values()
        expected, actual = (
            np.column_stack([boxes / _IMAGE_SIZE, *columns])
            for boxes, *columns in (self.model(*test_input.values(), threshold=0), outputs)
        )
        threshold_error = compute_threshold_error(outputs[1], self.model.threshold, is_kept)
        return max(compute_row_error(expected, actual, 4, MIN_SCORE), threshold_error)

    def _create_candidates(self, count: int) -> Arrays:
        """Return clusters of about six boxes, of the model's classes and of an unknown one."""
        generator, class_ids = np.random.default_rng(0), [*self.model.class_id_map.names]
        clusters = generator.integers(1 + count // 6, size=count)
        corners, sizes = generator.uniform(0.05, 0.45, (2, 1 + count, 2))[:, clusters]
        jitter = generator.normal(0, 0.05, (count, 4)) * np.tile(sizes, 2)
        boxes = _IMAGE_SIZE * (np.hstack([corners, corners + sizes]) + jitter)
        labels = generator.choice([*class_ids[:5], max(class_ids) + 1], 1 + count)[clusters]
        scores = generator.uniform(0.01, 1, count).astype(np.float32)
        return {"boxes": boxes.astype(np.float32), "scores": scores, "labels": labels}
