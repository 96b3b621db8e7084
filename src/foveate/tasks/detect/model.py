"""A trained detector."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch

from foveate.console import logger
from foveate.data.candidates.coco import read_category_ids
from foveate.data.checks.boxes import align_boxes_to_images, find_box_problems
from foveate.data.dataset import Dataset
from foveate.data.image import ImageLoader
from foveate.data.inputs import ImageInputs
from foveate.data.read import LabeledData
from foveate.engine.class_checks import check_evaluated_classes
from foveate.engine.feature_extractor import FeatureExtractor, ImageInput
from foveate.engine.image_summary import ImageSummary
from foveate.engine.model import ModelState, PredictionWriter
from foveate.engine.model_io import SavedModel
from foveate.engine.predictor import Predictor
from foveate.engine.training_data import select_readable_samples
from foveate.errors import FoveateError
from foveate.metrics.thresholds import ThresholdTarget, resolve_threshold
from foveate.models.detector.network import DetectorNetwork
from foveate.models.detector.windows import WindowNetwork
from foveate.nn import DuplicateRemoval, Rule
from foveate.tasks.boxes.error_analysis import BoxErrorAnalysis
from foveate.tasks.boxes.model import BoxModel
from foveate.tasks.boxes.nms_comparison import NmsComparison
from foveate.tasks.boxes.postprocessing import Postprocessor, optimize_for_inference
from foveate.tasks.detect import result
from foveate.tasks.detect.candidates import CandidateGenerator
from foveate.tasks.detect.enrolled_class import ClassFitter
from foveate.tasks.detect.enrollment import ENROLLED_RULE, Enrollment
from foveate.tasks.detect.evaluation import DetectEvaluation, create_error_analysis, list_targets
from foveate.tasks.detect.extractor import create_extractor
from foveate.tasks.detect.inference import DetectorInference, PaddedDetections
from foveate.tasks.detect.network import create_network, create_window_network, get_removal_network
from foveate.tasks.detect.settings import DetectSettings
from foveate.tasks.detect.summary import create_summary_predictor
from foveate.tasks.detect.tiles import AutoTiling
from foveate.tasks.enrollment import (
    check_remaining_classes,
    list_new_classes,
    list_removed_classes,
    read_enrollment_data,
)

_MIN_TILE_SIZE = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class Detector(BoxModel):
    """Finds the objects in an image, one box for each.

    Attributes:
        class_ids: The category ids of the training labels, if they had any.
        window_network: The layers for glimpses, if the detector takes any.
        training_image_size: The square root of a large training image's pixel count. A far larger
            image may be tiled. None in a model of format 1.
        tile_size: If set, images are processed in tiles of this many pixels.
    """

    task = "detect"

    settings: DetectSettings = field(repr=False)
    extractor: FeatureExtractor = field(repr=False)
    network: DetectorNetwork = field(repr=False)
    class_ids: Mapping[str, int] = field(repr=False)
    enrollment: Enrollment = field(repr=False)
    window_network: WindowNetwork | None = field(default=None, repr=False)
    training_image_size: int | None = field(default=None, repr=False)
    tile_size: int | None = None
    max_glimpses: int | None = None

    def predict(self, pictures: ImageInputs, *, threshold: float | None = None) -> Any:
        threshold = resolve_threshold(self.threshold, threshold)
        predictor = replace(self._optimized_inference, threshold=threshold).create_predictor()
        return predictor.predict(pictures, self._build_result)

    def create_summary_predictor(self) -> Predictor[ImageSummary]:
        inference = self._optimized_inference
        return create_summary_predictor(inference, self.threshold, len(self.classes))

    def enroll(
        self,
        data: LabeledData | None = None,
        *,
        replace: bool = False,
        remove: Iterable[str] = (),
        split: str | None = None,
        **read_options: Any,
    ) -> Self:
        """Return a copy with the new classes of `data`. The others' detections do not change.

        The arguments are those of `Tagger.enroll`, and `data` must have boxes.
        """
        model = self._remove_classes(list_removed_classes(self.classes, remove, replace))
        if data is not None:
            options = read_options | {"image_loader": self.image_loader}
            dataset, record = read_enrollment_data(data, split, self.training_record, **options)
            model = dataclasses.replace(model._add_classes(dataset), training_record=record)
        check_remaining_classes(model.classes)
        return model

    def tiled(self, side: int) -> Self:
        """Return a copy that predicts and evaluates in tiles of `side` pixels."""
        if side < _MIN_TILE_SIZE:
            remedy = "Pass about the side length of a training image, in pixels"
            raise FoveateError(f"--tile {side}", f"under {_MIN_TILE_SIZE} px", remedy)
        return replace(self, tile_size=side)

    def with_max_glimpses(self, count: int) -> Self:
        """Return a copy that visits at most `count` windows. With 0 it takes only the glance."""
        if count < 0:
            raise FoveateError(f"--max-glimpses {count}", "is negative", "Pass 0 or more")
        return replace(self, max_glimpses=count)

    def evaluate_dataset(
        self, dataset: Dataset, threshold: float | None
    ) -> tuple[DetectEvaluation, BoxErrorAnalysis]:
        resolve_threshold(0, threshold)
        check_evaluated_classes(dataset, self.classes)
        for problem in find_box_problems(dataset):
            logger.warning(str(problem))
        dataset = select_readable_samples(align_boxes_to_images(dataset))
        inference, results = self.create_inference(), self.nms_comparison.results
        methods = sorted(results, key=lambda x: x != self.nms_comparison.selected_method)
        survivors, mean_glimpse_count = replace(
            inference,
            generator=replace(inference.generator, return_attention=False),
            postprocessors=[self._create_postprocessor(results[x].rule) for x in methods],
        ).detect_dataset(dataset, "Evaluating")
        detections = {method: survivors[methods.index(method)] for method in results}
        targets = list_targets(dataset, self.classes)
        comparison = self.nms_comparison.evaluate(detections, targets, len(self.classes), threshold)
        selected_detections = detections[comparison.selected_method]
        error_analysis = create_error_analysis(
            dataset, self.classes, selected_detections, comparison, inference
        )
        evaluation = DetectEvaluation.from_detections(
            comparison, selected_detections, targets, self.classes, mean_glimpse_count
        )
        return evaluation, error_analysis

    def get_writers(self, coco_path: Path | None = None) -> Mapping[str, PredictionWriter]:
        file_ids = read_category_ids(coco_path, self.classes) if coco_path else None
        category_ids = file_ids or self._get_category_ids()
        return {
            ".json": partial(result.write_coco_results, category_ids, coco_path),
            ".csv": partial(result.write_counts, self.classes),
        }

    def get_state(self) -> ModelState:
        parameters, enrollment_tensors = self.enrollment.get_state()
        parameters |= {
            "class_ids": dict(self.class_ids),
            "training_image_size": self.training_image_size,
            "max_glimpses": self.max_glimpses,
        }
        state = self.nms_comparison.create_state(self.network.state_dict(), parameters)
        state.tensors.update(enrollment_tensors)
        if self.window_network:
            state.tensors["window_network"] = self.window_network.state_dict()
        return state

    @classmethod
    def from_state(cls, saved: SavedModel, device: torch.device) -> Self:
        metadata, tensors = saved
        settings = DetectSettings.model_validate(metadata.settings)
        extractor = create_extractor(settings, metadata.preprocessing or ImageLoader(), device)
        enrollment = Enrollment.from_state(saved)
        class_count = len(enrollment.network_classes)
        network = create_network(settings, class_count, extractor, pretrained=False)
        network.load_state_dict(tensors["network"])
        if window_network := create_window_network(settings, class_count, extractor):
            window_network.load_state_dict(tensors["window_network"])
        return cls(
            classes=metadata.classes,
            settings=settings,
            extractor=extractor,
            network=network.to(device).eval(),
            class_ids=metadata.fitted["class_ids"],
            enrollment=enrollment,
            window_network=window_network,
            training_image_size=metadata.fitted.get("training_image_size"),
            max_glimpses=metadata.fitted.get("max_glimpses"),
            nms_comparison=NmsComparison.from_state(metadata.fitted, tensors),
        )

    def get_postprocessor(self, rule: Rule | None) -> Postprocessor:
        """Return `rule`, or for None the duplicate removal network, for the trained classes."""
        postprocessor = rule or get_removal_network(self.network, self.window_network)
        assert postprocessor
        return postprocessor

    def create_inference(self, optimize: bool = False) -> DetectorInference:
        """With `optimize`, a CPU runs duplicate removal in ONNX Runtime, which is faster."""
        postprocessor = self._create_postprocessor(self.nms_comparison.selected.rule, optimize)
        generator = CandidateGenerator(
            self.extractor,
            self.enrollment.extend_network(self.network),
            self.window_network,
            self.settings.uses_flip_tta,
            # Attention does not cross from window to window.
            return_attention=any(self.settings.head.relations) and not self.window_network,
            max_glimpses=self.max_glimpses,
        )
        auto_tiling = None
        if size := self.training_image_size:
            trained_count = len(self.classes) - len(self.enrollment.classes)
            auto_tiling = AutoTiling(max(size, _MIN_TILE_SIZE), self.threshold, trained_count)
        return DetectorInference(
            generator, [postprocessor], tile_size=self.tile_size, auto_tiling=auto_tiling
        )

    @cached_property
    def _optimized_inference(self) -> DetectorInference:
        return self.create_inference(optimize=True)

    def _create_postprocessor(self, rule: Rule | None, optimize: bool = False) -> Postprocessor:
        postprocessor = self.get_postprocessor(rule)
        if optimize and isinstance(postprocessor, DuplicateRemoval):
            postprocessor = optimize_for_inference(postprocessor)
        return self.enrollment.extend_postprocessor(postprocessor, self.classes, ENROLLED_RULE)

    def _get_category_ids(self) -> Mapping[str, int]:
        return self.class_ids or {name: index for index, name in enumerate(self.classes, 1)}

    def _remove_classes(self, names: list[str]) -> Self:
        return replace(
            self,
            classes=tuple(name for name in self.classes if name not in names),
            class_ids=self._get_category_ids(),  # A removed class keeps its id reserved.
            enrollment=self.enrollment.remove_classes(names),
        )

    def _add_classes(self, dataset: Dataset) -> Self:
        if not self.extractor.is_frozen:
            cause = "has the paper's tuned ResNet, and enrollment needs a frozen backbone"
            raise FoveateError("this model", cause, "Train it again with the new classes")
        dataset = select_readable_samples(align_boxes_to_images(dataset), dataset.digests)
        names, class_ids = list_new_classes(dataset, self.classes), dict(self.class_ids)
        for name in names:
            class_id = dataset.class_ids.get(name)
            if class_id is None or class_id in class_ids.values():
                class_id = max(class_ids.values()) + 1
            class_ids.setdefault(name, class_id)
        fitter = ClassFitter(self.extractor, self.network)
        threshold = self.nms_comparison.selected.matches.fit_threshold(ThresholdTarget())
        enrollment = self.enrollment.add_classes(names, dataset, fitter, threshold)
        classes = (*self.classes, *names)
        return replace(self, classes=classes, class_ids=class_ids, enrollment=enrollment)

    def _build_result(self, image: ImageInput, output: PaddedDetections) -> result.DetectResult:
        [detections], windows = output.to_pixels(*image.resized_image.original_size)
        rows = zip(*(tensor.tolist() for tensor in detections), strict=True)
        objects = [
            result.DetectedObject(
                self.classes[label],
                score,
                tuple(box),
                [result.AttentionWeight(i, w) for i, w in zip(attended, weights, strict=True) if w],
            )
            for box, score, label, attended, weights in rows
        ]
        source = self.extractor.describe_source(image)
        return result.DetectResult(*source, objects, [*map(tuple, windows.tolist())], self.classes)
