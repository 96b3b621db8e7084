"""A detector as one module, from pixels to final boxes, their attention and the visited windows."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveate.errors import FoveateError
from foveate.models.detector.necks import DetectorInput
from foveate.models.detector.proposers import create_size_tensor
from foveate.models.detector.second_stage import DetectorOutput
from foveate.models.detector.windows import WindowNetwork, pad_to_multiple
from foveate.models.precision import round_to_float16
from foveate.nn import Candidates, DuplicateRemoval, Rule, Survivors
from foveate.onnx_export.onnx_file import Arrays
from foveate.onnx_export.parity import (
    TOLERANCE,
    compute_max_error,
    compute_row_error,
    compute_threshold_error,
)
from foveate.onnx_export.wrapper import ImageExportWrapper
from foveate.ops.loops import run_while_loop
from foveate.tasks.boxes.export import require_exportable, suppress_in_graph
from foveate.tasks.boxes.postprocessing import Postprocessor
from foveate.tasks.detect.detections import MAX_ATTENDED, Detections
from foveate.tasks.detect.enrollment import ENROLLED_RULE
from foveate.tasks.detect.model import Detector
from foveate.tasks.detect.result import DetectResult

_BOX_OUTPUT_NAMES = "counts", "boxes", "scores", "labels", "kept", "attended", "attention"
_WINDOW_OUTPUT_NAMES = "window_counts", "windows"
_SCORE_COLUMN = 4
_TOP_BOX_COUNT = 10


class DetectorExportWrapper(ImageExportWrapper):
    takes_single_image = True

    def __init__(self, model: Detector) -> None:
        extractor, selected_result = model.extractor, model.nms_comparison.selected
        if not extractor.is_frozen:
            cause, remedy = "has the paper's tuned ResNet", "Export one of another --preset"
            raise FoveateError("this model", cause, remedy)
        resize_rule = extractor.resize_rules[extractor.views[0].size]
        super().__init__(extractor.image_loader, resize_rule)
        self.model = replace(model, training_image_size=None)  # A file does not tile.
        self.threshold, self.all_outputs_empty = selected_result.threshold, True
        self.generator = model.create_inference().generator
        self.backbone, self.network = extractor.get_backbone(), self.generator.network
        self.window_network, self.divisor = model.window_network, resize_rule.divisor
        self.postprocessor = require_exportable(model.get_postprocessor(selected_result.rule))
        self.output_names = _BOX_OUTPUT_NAMES
        if self.window_network:
            self.output_names += _WINDOW_OUTPUT_NAMES

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        size = create_size_tensor((images.shape[1], images.shape[2]), images.device).repeat(2)
        extras: tuple[Tensor, ...]
        if self.window_network:
            # The glance and the grid would not cover a side that is no multiple of `divisor`.
            source = pad_to_multiple(images[0], self.divisor)
            survivors, windows = self._detect_with_glimpses(self.window_network, source)
            weights = survivors.scores.new_zeros(survivors.scores.shape[0], MAX_ATTENDED)
            extras = weights.long(), weights, _count_rows(windows), (windows / size).clamp(max=1)
        else:
            survivors, extras = self._detect_with_attention(images)
        boxes, scores, labels, _ = survivors
        is_kept = scores >= self.threshold
        return _count_rows(boxes), (boxes / size).clamp(0, 1), scores, labels, is_kept, *extras

    def _detect_with_attention(self, images: Tensor) -> tuple[Survivors, tuple[Tensor, ...]]:
        """Return the boxes of a single pass, and their `attended` indices and attention weights."""
        output, _ = self._run_network(images, return_attention=True)
        candidates, proposal_indices = _select_candidates(output)
        survivors = self._suppress_duplicates(candidates)
        # A box without area gets no attention, so those below the threshold take none.
        kept_boxes = survivors.boxes * (survivors.scores >= self.threshold).unsqueeze(1)
        detections = Detections.with_attention(
            survivors._replace(boxes=kept_boxes), proposal_indices, output.boxes, output.attention
        )
        return survivors, detections[3:]

    def _detect_with_glimpses(
        self, network: WindowNetwork, source: Tensor
    ) -> tuple[Survivors, Tensor]:
        """Return the boxes and the visited windows [T, 4], in pixels of `source` [H, W, 3]."""
        layout = network.layout
        glance_output, feature_map = self._run_network(layout.create_glance(source)[None])
        grid = layout.make_grid(feature_map.shape[0], feature_map.shape[1])
        scores, _ = network(feature_map, glance_output.boxes, glance_output.objectness)
        selected_windows, windows = (
            grid.windows[x] for x in self.generator.select_windows(network, scores)
        )
        selected_count, window_count = _count_rows(selected_windows), _count_rows(windows)

        def visit_window(index: Tensor, *fields: Tensor) -> tuple[Any, ...]:
            window = windows.index_select(0, index)[0]
            output, _ = self._run_network(layout.crop_window(source, window)[None])
            rows = network.place_window_candidates(_select_candidates(output)[0], grid, window)
            rows = self.generator.filter_window_candidates(rows, index < selected_count)
            return index + 1, *Candidates.concatenate_parts([Candidates._make(fields), rows])

        rows, _ = _select_candidates(glance_output)
        rows = network.place_glance_candidates(rows, grid, selected_windows)
        state: tuple[Any, ...] = torch.zeros_like(window_count), *rows
        _, *fields = run_while_loop(lambda i, *_: (i < window_count)[0], visit_window, *state)
        # The traced row count is that of one iteration. Selecting all rows gives them a new one.
        candidates = Candidates._make(fields)
        candidates = candidates.select_rows((candidates.labels >= 0).nonzero()[:, 0])
        return self._suppress_duplicates(candidates), windows

    def _suppress_duplicates(self, candidates: Candidates) -> Survivors:
        def wrap_for_graph(postprocessor: Rule | DuplicateRemoval) -> Postprocessor:
            return lambda images: [suppress_in_graph(postprocessor, images[0])]

        trained, enrolled = map(wrap_for_graph, (self.postprocessor, ENROLLED_RULE))
        enrollment, classes = self.model.enrollment, self.model.classes
        [survivors] = enrollment.extend_postprocessor(trained, classes, enrolled)([candidates])
        rows = (survivors.labels >= 0).nonzero()[:, 0]
        return Survivors._make(field[rows] for field in survivors)

    def _run_network(
        self, images: Tensor, return_attention: bool = False
    ) -> tuple[DetectorOutput, Tensor]:
        """Return the output and the feature map for a batch of one, without the batch axis."""
        feature_map = round_to_float16(self.backbone(images).feature_map)
        average_flips = self.model.settings.uses_flip_tta
        batch = self.network(DetectorInput(images, feature_map), average_flips, return_attention)
        return DetectorOutput._make(x[0] for x in batch), feature_map[0]

    def compute_parity_error(self, image_path: Path, outputs: Arrays) -> float:
        """Compare the boxes, and the windows in any order."""
        predict = partial(self.model.predict, image_path)
        if not self.window_network:
            return self._compute_box_error(outputs, predict(), predict(threshold=0))
        window_counts, windows = (outputs[name] for name in _WINDOW_OUTPUT_NAMES)
        with self.window_network.register_forward_hook(partial(_bias_window_scores, windows)):
            result, unfiltered_result = predict(), predict(threshold=0)
        expected = np.reshape(result.windows, (-1, 4)) / ([result.width, result.height] * 2)
        return max(
            self._compute_box_error(outputs, result, unfiltered_result),
            compute_max_error(len(expected), window_counts),
            compute_max_error(sorted(expected.tolist()), sorted(windows.tolist())),
        )

    def _compute_box_error(
        self, outputs: Arrays, result: DetectResult, unfiltered_result: DetectResult
    ) -> float:
        """Compare the kept boxes with their attention, and the top boxes at any score."""
        box_counts, boxes, scores, labels, is_kept, attended_indices, weights = (
            outputs[name] for name in _BOX_OUTPUT_NAMES
        )
        if box_counts.tolist() != [len(boxes)] or (attended_indices >= len(boxes)).any():
            return np.inf
        attended_box_sum = (boxes[attended_indices] * weights[..., None]).sum(1)
        actual = np.column_stack([boxes, scores, labels, attended_box_sum])
        expected, all_rows = _to_rows(result), _to_rows(unfiltered_result)
        self.all_outputs_empty &= not len(expected)
        top_rows = all_rows[:_TOP_BOX_COUNT, :6]
        min_top_score = top_rows[-1, _SCORE_COLUMN] if len(top_rows) == _TOP_BOX_COUNT else 0
        return max(
            compute_threshold_error(scores, self.threshold, is_kept),
            compute_row_error(expected, actual[is_kept], _SCORE_COLUMN, self.threshold),
            compute_row_error(top_rows, actual[:_TOP_BOX_COUNT, :6], _SCORE_COLUMN, min_top_score),
        )


def _select_candidates(output: DetectorOutput) -> tuple[Candidates, Tensor]:
    """Return one image's candidates without padding, and the index of each one's proposal."""
    rows = (output.scores > 0).nonzero()[:, 0]
    indices, scores, labels = (
        output.proposal_indices[rows],
        output.scores[rows],
        output.labels[rows],
    )
    return Candidates(output.boxes[indices], scores, labels, output.appearance[indices]), indices


def _count_rows(boxes: Tensor) -> Tensor:
    return torch.ones_like(boxes[:, 0], dtype=torch.long).sum(0, keepdim=True)


def _bias_window_scores(
    file_windows: NDArray[np.floating],
    network: WindowNetwork,
    inputs: tuple[Tensor, ...],
    outputs: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor]:
    """Move the policy's scores by `TOLERANCE` toward the selection of `file_windows` [T, 4].

    With this forward hook, the model resolves near ties as the file did, both with `min_score` and
    between windows that compete for `max_glimpses`.
    """
    grid, (scores, patch_values) = network.layout.make_grid(*inputs[0].shape[:2]), outputs
    file_corners = (torch.tensor(file_windows[:, :2]) * grid.size).round()
    is_visited = (grid.windows[:, None, :2] == file_corners).all(2).any(1)
    return scores + torch.where(is_visited, TOLERANCE, -TOLERANCE), patch_values


def _to_rows(result: DetectResult) -> NDArray[np.floating]:
    """Return each object's box, score, label, and attention-weighted sum of the other boxes."""
    size = [result.width, result.height] * 2
    boxes = np.reshape([x.box for x in result.objects], (-1, 4)) / size
    rows = [
        [*box, x.score, result.classes.index(x.name), *attended_box_sum]
        for box, x in zip(boxes, result.objects, strict=True)
        for attended_box_sum in [sum((a.weight * boxes[a.index] for a in x.attended), np.zeros(4))]
    ]
    return np.reshape(rows, (-1, 10))
