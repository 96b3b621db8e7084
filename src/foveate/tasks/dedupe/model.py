"""A trained replacement for one detector's NMS."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import torch

from foveate.data.candidates.read import attach_images, read_candidates
from foveate.data.dataset import ClassIdMap, Dataset
from foveate.data.image import ImageLoader, ImageSource
from foveate.data.inputs import StrPath
from foveate.engine.model import ModelState
from foveate.engine.model_io import SavedModel
from foveate.errors import FoveateError
from foveate.metrics.thresholds import resolve_threshold
from foveate.nn import Candidates, DuplicateRemoval, Rule, Survivors
from foveate.tasks.boxes.error_analysis import BoxErrorAnalysis
from foveate.tasks.boxes.model import BoxModel
from foveate.tasks.boxes.nms_comparison import NmsComparison
from foveate.tasks.boxes.postprocessing import (
    Postprocessor,
    optimize_for_inference,
    suppress_batch,
    suppress_duplicates,
)
from foveate.tasks.dedupe import checks, class_ids
from foveate.tasks.dedupe.dataset import CandidateDataset, load_inputs
from foveate.tasks.dedupe.settings import DedupeSettings

if TYPE_CHECKING:
    from supervision import Detections

_CHUNK_SIZE, _APPEARANCE_CHUNK_SIZE = 2048, 32  # In images.


@dataclass(frozen=True, eq=False, kw_only=True)
class Deduper(BoxModel):
    """Removes a detector's duplicate boxes, as a replacement for `batched_nms`.

    Attributes:
        initial_rule: The rule that the untrained network approximated.
        network: None if a classical rule was selected.
    """

    task = "dedupe"

    class_id_map: ClassIdMap
    settings: DedupeSettings = field(repr=False)
    initial_rule: Rule = field(repr=False)
    network: DuplicateRemoval | None = field(repr=False)

    @cached_property
    def label_table(self) -> torch.Tensor:
        return class_ids.create_label_table(self.class_id_map.names, self.classes)

    def __call__(
        self,
        boxes: Any,
        scores: Any,
        labels: Any = None,
        *,
        threshold: float | None = None,
        picture: ImageSource | None = None,
    ) -> Survivors:
        """Return one image's kept candidates: tensors if `boxes` is a tensor, else NumPy arrays.

        Args:
            boxes: [N, 4] as x1, y1, x2, y2.
            labels: The detector's class ids, as in the training candidates. None is one class:
                the model's only one, or else an unknown one.
            threshold: The lowest new score to keep. The default is `self.threshold`.
            picture: The image, which only a model with `appearance=true` needs.
        """
        threshold = resolve_threshold(self.threshold, threshold)
        box_tensor, score_tensor, ids = checks.parse_candidate_arrays(boxes, scores, labels)
        ids, class_count = ids.cpu(), len(self.classes)
        if labels is None:
            class_indices = torch.full_like(ids, 0 if class_count == 1 else class_count)
        else:
            class_indices = class_ids.map_class_ids(ids, self.label_table, class_count)
        candidates = Candidates(box_tensor, score_tensor, class_indices)
        inputs = load_inputs([candidates], [picture], self.extractor, self._device)
        survivors = suppress_batch(self._postprocessor, [*inputs])[0].above(threshold)
        survivors = survivors._replace(labels=ids[survivors.indices])
        if isinstance(boxes, torch.Tensor):
            return Survivors._make(tensor.to(boxes.device) for tensor in survivors)
        return Survivors._make(tensor.numpy() for tensor in survivors)

    def filter(self, detections: "Detections", **options: Any) -> "Detections":
        """Call the model on `supervision.Detections`. A kept box keeps its mask and other data."""
        survivors = self(detections.xyxy, detections.confidence, detections.class_id, **options)
        kept_detections: Any = detections[np.asarray(survivors.indices)]
        return replace(kept_detections, xyxy=survivors.boxes, confidence=survivors.scores)

    def predict(self, pictures: Any, *, threshold: float | None = None) -> NoReturn:
        remedy = "Pass --candidates, or in Python call model(boxes, scores, labels)"
        raise FoveateError("a dedupe model", "takes a detector's boxes, not images", remedy)

    def predict_candidates(
        self,
        candidates: StrPath,
        images: StrPath | None = None,
        *,
        threshold: float | None = None,
    ) -> list[dict[str, Any]]:
        """Return the kept boxes of a file or YOLO directory as COCO results, with the input's ids.

        Args:
            images: A COCO file that lists the images, or the directory that contains them.
        """
        return [*chain(*self.stream_candidates(candidates, images, threshold=threshold))]

    def stream_candidates(
        self,
        candidates: StrPath,
        images: StrPath | None = None,
        *,
        threshold: float | None = None,
        start: int = 0,
    ) -> Iterator[list[dict[str, Any]]]:
        """Yield the rows of `predict_candidates` for each image, from the index `start` on."""
        threshold = resolve_threshold(self.threshold, threshold)
        table = read_candidates(Path(candidates))
        if images:
            table = attach_images(table, Path(images))
        checks.check_against_image_sizes(table)
        names = class_ids.resolve_class_names(table, self.class_id_map, self.classes)
        image_rows, ids = table.group_rows_by_image(), table.labels
        label_table = class_ids.create_label_table(names, self.classes)
        labels = class_ids.map_class_ids(torch.from_numpy(ids), label_table, len(self.classes))
        if table.is_yolo and images and Path(images).is_file():
            ids = class_ids.map_to_category_ids(ids, names, Path(images))
        fields = table.boxes.astype(np.float32), table.scores.astype(np.float32), labels.numpy()
        inputs = [Candidates(*(torch.from_numpy(x[rows]) for x in fields)) for rows in image_rows]
        checks.warn_if_suppressed(inputs)

        # Chunks begin at fixed image indices, so that the scores do not depend on `start`.
        chunk_size = _APPEARANCE_CHUNK_SIZE if self.extractor else _CHUNK_SIZE
        for offset in range(start - start % chunk_size, len(inputs), chunk_size):
            chunk = slice(offset, offset + chunk_size)
            paths = (image.name if self.extractor else None for image in table.images[chunk])
            sources = [path if path and Path(path).is_file() else None for path in paths]
            chunk_inputs = load_inputs(inputs[chunk], sources, self.extractor, self._device)
            chunk_survivors = suppress_duplicates(self._postprocessor, chunk_inputs)
            for index, survivors in enumerate(chunk_survivors, offset):
                if index >= start:
                    image_id, row_ids = table.images[index].id, ids[image_rows[index]]
                    yield _format_coco_results(image_id, row_ids, survivors, threshold)

    def evaluate_dataset(
        self, dataset: Dataset, threshold: float | None
    ) -> tuple[NmsComparison, BoxErrorAnalysis]:
        """Evaluate the selected method and the tuned rules, each at its fitted threshold."""
        classes = tuple(dict.fromkeys(self.classes + dataset.classes))
        candidate_dataset = CandidateDataset.from_dataset(dataset, classes, self.extractor)
        checks.check_against_targets(candidate_dataset, dataset.source)
        survivors_by_method = {
            method: suppress_duplicates(result.rule, candidate_dataset.candidates)
            for method, result in self.nms_comparison.results.items()
            if result.rule
        }
        if self.network:
            inputs = candidate_dataset.load_inputs(self._device)
            survivors_by_method["network"] = suppress_duplicates(self._postprocessor, inputs)
        comparison = self.nms_comparison.evaluate(
            survivors_by_method, candidate_dataset.targets, len(classes), threshold
        )
        survivors = survivors_by_method[comparison.selected_method]
        return comparison, candidate_dataset.create_error_analysis(survivors, comparison)

    def get_state(self) -> ModelState:
        weights = self.network.state_dict() if self.network else {}
        fitted_parameters = {"start": asdict(self.initial_rule), **self.class_id_map._asdict()}
        return self.nms_comparison.create_state(weights, fitted_parameters)

    @classmethod
    def from_state(cls, saved: SavedModel, device: torch.device) -> Self:
        metadata, tensors = saved
        settings, fitted_parameters = DedupeSettings(**metadata.settings), metadata.fitted
        comparison = NmsComparison.from_state(fitted_parameters, tensors)
        initial_rule = Rule(**fitted_parameters["start"])
        network = extractor = None
        if not comparison.selected.rule:
            image_loader = metadata.preprocessing or ImageLoader()
            extractor = settings.create_extractor(image_loader, device, is_restoring=True)
            network = settings.create_network(len(metadata.classes), extractor, initial_rule)
            network.to(device).eval().load_state_dict(tensors["network"])
        names = {int(class_id): name for class_id, name in fitted_parameters["names"].items()}
        return cls(
            classes=metadata.classes,
            class_id_map=ClassIdMap(names, fitted_parameters["from_yolo"]),
            settings=settings,
            extractor=extractor,
            nms_comparison=comparison,
            initial_rule=initial_rule,
            network=network,
        )

    @cached_property
    def _postprocessor(self) -> Postprocessor:
        if self.network:
            return optimize_for_inference(self.network)
        return self.nms_comparison.selected.rule or self.initial_rule

    @cached_property
    def _device(self) -> torch.device:
        return self.network.thresholds.device if self.network else torch.device("cpu")


def _format_coco_results(
    image_id: int | str, category_ids: np.ndarray, survivors: Survivors, threshold: float
) -> list[dict[str, Any]]:
    count = int((survivors.scores.numpy() >= threshold).sum())
    boxes, scores, _, indices = (tensor.numpy()[:count] for tensor in survivors)
    boxes = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(float).round(5)
    rows = zip(category_ids[indices].tolist(), boxes.tolist(), scores.tolist(), strict=True)
    return [
        {"image_id": image_id, "category_id": category_id, "bbox": box, "score": score}
        for category_id, box, score in rows
    ]
