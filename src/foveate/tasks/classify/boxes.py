"""Classifying or rejecting the boxes of another detector."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from foveate.data.candidates.coco import read_image_records
from foveate.data.candidates.join import match_images
from foveate.data.candidates.read import read_candidates
from foveate.data.candidates.table import ImageRecord, get_image_stem, infer_image_id
from foveate.data.dataset import BoxXYXY
from foveate.data.image import LoadedImage
from foveate.data.prelabel import PredictedLabel, Prelabel
from foveate.engine.feature_extractor import ImageInput
from foveate.engine.predictor import PredictionFailure
from foveate.errors import FoveateError, UnreadableImageError
from foveate.files import write_json_array
from foveate.models.classifier import ClassifierInference, ClassifierOutput
from foveate.tasks.classify.extractor import ClassifierExtractor, crop_box, memoize_locked
from foveate.tasks.classify.result import UNKNOWN_LABEL, ClassPrediction
from foveate.visualization.image_result import ImageResult
from foveate.visualization.overlay import BoxOverlay, Overlay


class ImageDetections(NamedTuple):
    """One image's `id`, `boxes` [N, 4] and `scores` [N], as read from a detector's output file."""

    path: Path
    id: int | str
    boxes: np.ndarray
    scores: np.ndarray
    is_normalized: bool

    def to_pixels(self, width: int, height: int) -> list[BoxXYXY]:
        boxes = self.boxes * ([width, height] * 2 if self.is_normalized else 1)
        if len(boxes) > 3 and boxes.max() <= 2 < min(width, height) / 8:
            remedy = "Write each bbox as [x, y, width, height] in pixels"
            raise FoveateError(self.path, "has boxes that look normalized to 0..1", remedy)
        return [tuple(box) for box in boxes.tolist()]


@dataclass(frozen=True)
class BoxPrediction(ClassPrediction):
    box: BoxXYXY
    detector_score: float

    def to_json(self) -> dict[str, Any]:
        record = {"name": self.label, "score": self.scores[self.top_class], "box": self.box}
        return record | {"familiarity": self.familiarity, "detector_score": self.detector_score}


@dataclass(frozen=True)
class BoxesResult(ImageResult):
    """Every box of an image, in the detector's order. A rejected box has `label` None."""

    image: str
    id: int | str
    objects: list[BoxPrediction]

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"objects": [x.to_json() for x in self.objects]}

    def to_coco_record(self) -> dict[str, Any]:
        """Return a record for `write_coco`. Rejected boxes have no class, and are omitted."""
        prelabel = self.to_prelabel()
        classes = list(prelabel.classes)
        annotations = [
            {
                "image_id": self.id,
                "category_id": classes.index(name) + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": score,
            }
            for name, score, (x1, y1, x2, y2) in prelabel.labels
        ]
        size = {"width": self.width, "height": self.height}
        image = {"id": self.id, "file_name": Path(self.image).name, **size}
        return {"image": image, "classes": classes, "annotations": annotations}

    def to_prelabel(self) -> Prelabel:
        labels = (
            PredictedLabel(x.label, x.detector_score * x.scores[x.label], x.box)
            for x in self.objects
            if x.label
        )
        classes = self.objects[0].scores if self.objects else ()
        return self._create_prelabel("boxes", classes, labels)

    def summary(self) -> str:
        return ", ".join(x.label or UNKNOWN_LABEL for x in self.objects) or "(no box)"

    def create_overlay(self) -> Overlay:
        boxes = [
            BoxOverlay(x.summary(), x.box, color_index=list(x.scores).index(x.label))
            for x in self.objects
            if x.label is not None
        ]
        return Overlay(boxes)


def read_detections(
    paths: Sequence[Path], boxes_path: Path, coco_path: Path | None
) -> list[ImageDetections]:
    """Return each image's boxes in `boxes_path`, matched by file stem or by id in `coco_path`."""
    table = read_candidates(boxes_path)
    coco_images = read_image_records(coco_path) if coco_path else []
    if coco_path:
        pairs = zip(table.images, match_images(table, coco_images, coco_path)[0], strict=True)
        images = [image if i is None else coco_images[i] for image, i in pairs]
        table = replace(table, images=images)
    records = [ImageRecord(get_image_stem(path), str(path)) for path in paths]
    indices, _ = match_images(table, records, boxes_path, require_all=False)
    if len(table.scores) and set(indices) <= {None}:
        remedy = "If its image ids are not the images' stems, pass their COCO file to --images"
        raise FoveateError(boxes_path, "has no box for any of these images", remedy)
    groups = zip(indices, table.images, table.group_rows_by_image(), strict=True)
    matches = {index: (image.id, rows) for index, image, rows in groups}
    ids_by_stem = {get_image_stem(image.name or ""): image.id for image in coco_images}
    detections = []
    for index, path in enumerate(paths):
        default_id = ids_by_stem.get(get_image_stem(path), infer_image_id(path))
        image_id, rows = matches.get(index, (default_id, np.zeros(0, np.intp)))
        boxes, scores = table.boxes[rows], table.scores[rows]
        detections.append(ImageDetections(path, image_id, boxes, scores, table.is_normalized))
    return detections


def classify_boxes(
    detections: Sequence[ImageDetections],
    extractor: ClassifierExtractor,
    inference: ClassifierInference,
    build_prediction: Callable[[ClassifierOutput], ClassPrediction],
) -> Iterator[BoxesResult | PredictionFailure]:
    """Yield a result for each image. The decoder threads crop, and a batch may span images."""

    def list_jobs(image_detections: ImageDetections) -> Iterator[Callable[[], object]]:
        """Return a job that creates an empty `BoxesResult`, then a job that crops each box."""
        load_image = partial(extractor.image_loader.load, image_detections.path)

        @memoize_locked
        def decode_file() -> tuple[LoadedImage, list[BoxXYXY]] | PredictionFailure:
            try:
                image = load_image()
            except UnreadableImageError as error:
                return PredictionFailure(str(image_detections.path), str(error))
            return image, image_detections.to_pixels(image.width, image.height)

        def run_job(box_index: int | None) -> object:
            if isinstance(decoded := decode_file(), PredictionFailure):
                return decoded
            image, boxes = decoded
            if box_index is None:
                path, image_id = str(image_detections.path), image_detections.id
                return BoxesResult(path, *image.image.size, load_image, image_id, [])
            crop = crop_box(image.image, boxes[box_index], extractor.settings.box_margin)
            resized_crop = extractor.resize_image(crop)
            return ImageInput(image_detections.path, None, lambda: resized_crop)

        return (partial(run_job, index) for index in (None, *range(len(image_detections.boxes))))

    predictor = extractor.create_predictor(inference, lambda job: job())
    jobs = chain.from_iterable(map(list_jobs, detections))
    results = predictor.iterate_results(jobs, lambda _, output: build_prediction(output))
    for image_detections in detections:
        result, *predictions = islice(results, 1 + len(image_detections.boxes))
        if isinstance(result, BoxesResult):
            boxes = image_detections.to_pixels(result.width, result.height)
            scores = image_detections.scores.tolist()
            for prediction, box, score in zip(predictions, boxes, scores, strict=True):
                box_prediction = BoxPrediction(**vars(prediction), box=box, detector_score=score)
                result.objects.append(box_prediction)
        yield result


def write_coco(records: Iterable[dict[str, Any]], file: TextIO, _directory: Path) -> None:
    """Write `to_coco_record` records as a full COCO file with scores."""
    images: list[dict[str, Any]] = []
    classes: list[str] = []

    def read_annotations() -> Iterator[dict[str, Any]]:
        for record in records:
            if "error" not in record:
                images.append(record["image"])
                classes[:] = classes or record["classes"]
                yield from record["annotations"]

    # `images` comes first in the file, where readers look for it, but is complete only at the end.
    with tempfile.TemporaryFile("w+", encoding="ascii") as annotations_file:
        rows = ({"id": number} | row for number, row in enumerate(read_annotations(), 1))
        write_json_array(rows, annotations_file)
        categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
        file.write(f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}, ')
        file.write('"annotations": ')
        annotations_file.seek(0)
        shutil.copyfileobj(annotations_file, file)
    file.write("}")
