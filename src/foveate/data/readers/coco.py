"""COCO JSON: one file, or one for each split. Boxes are x, y, width, height in pixels."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from foveate.data.dataset import Box, Dataset, Sample
from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.documents import MalformedDocumentError, parse_json
from foveate.data.labels.source import LabelSource
from foveate.data.labels.text import read_leading_bytes
from foveate.data.names import normalize_class_name
from foveate.data.readers.boxes import build_box_sample, parse_declared_size
from foveate.data.readers.coco_geometry import Segmentation, get_annotation_corners
from foveate.errors import FoveateError

_SUFFIXES = (".json", ".json.gz")


class ImageEntry(msgspec.Struct, gc=False):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class Category(msgspec.Struct):
    id: int
    name: str | int
    supercategory: Any = None

    @property
    def class_name(self) -> str:
        return normalize_class_name(str(self.name))

    @property
    def is_root(self) -> bool:
        return self.supercategory in (None, "", "none")


class _Instance(msgspec.Struct, gc=False, kw_only=True):
    category_id: int | None = None
    bbox: tuple[float, ...] | None = None
    iscrowd: bool | float | None = None
    difficult: Any = None
    ignore: Any = None
    attributes: Any = None

    def get_attribute(self, name: str) -> Any:
        return self.attributes.get(name) if isinstance(self.attributes, dict) else None

    @property
    def is_difficult(self) -> bool:
        flags = self.difficult, self.ignore, self.get_attribute("difficult")
        return any(flag in (1, "1", "true", "True") for flag in flags)


class _Annotation(_Instance, gc=False):
    """An annotation of one instance or, in a panoptic file, of all the segments of an image."""

    image_id: int | str
    segments_info: tuple[_Instance, ...] | None = None
    caption: str | None = None


class _Document(msgspec.Struct):
    images: list[ImageEntry]
    annotations: list[_Annotation] = []
    categories: list[Category] = []


class _SegmentationEntry(msgspec.Struct, gc=False):
    segmentation: Segmentation = None


class _SegmentationDocument(msgspec.Struct):
    annotations: list[_SegmentationEntry]


def find_files(source: LabelSource) -> list[Path]:
    files = source.find_files(*_SUFFIXES)
    # The official download has caption and keypoint files next to the instances files.
    instance_files = [file for file in files if file.name.startswith("instances")]
    candidate_files = [file for file in instance_files or files if _lists_coco_images(source, file)]
    annotated_files = [
        file for file in candidate_files if '"category_id"' in source.read_text(file)
    ]
    # A split whose images are all negatives has the key "annotations", but no category_id.
    negative_files = [
        file
        for file in candidate_files
        if file in instance_files
        and file not in annotated_files
        and '"annotations"' in source.read_text(file)
    ]
    return source.require_one_file_per_split(
        sorted(annotated_files + negative_files) if annotated_files else []
    )


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    samples: list[Sample] = []
    diagnostics: list[str] = []
    class_ids: dict[str, int] = {}
    for file in files:
        document = _parse_document(source, file)
        samples += _build_samples(source, file, document)
        diagnostics += _report_unlisted_images(file, document)
        root_categories = _find_unannotated_root_categories(document)
        heading = "Skipped root categories with no annotations"
        diagnostics += format_diagnostic(
            heading, [category.class_name for category in root_categories.values()]
        )
        file_class_ids = {
            c.class_name: c.id for c in document.categories if c.id not in root_categories
        }
        conflicting_classes = [
            name
            for name, class_id in file_class_ids.items()
            if class_ids.get(name, class_id) != class_id
        ]
        diagnostics += format_diagnostic(
            f"Matched by name, since {file.name} gives them other ids", conflicting_classes
        )
        class_ids = file_class_ids | class_ids
    classes = tuple(sorted(class_ids, key=lambda name: (class_ids[name], name)))
    return Dataset(
        source.path, "COCO", classes, tuple(samples), class_ids, tuple(dict.fromkeys(diagnostics))
    )


def _find_unannotated_root_categories(document: _Document) -> dict[int, Category]:
    """Return the top-level supercategories that have no annotations, by category id.

    Roboflow adds such a category, named after the project, as the parent of all classes.
    """
    supercategory_names = {str(c.supercategory) for c in document.categories if not c.is_root}
    root_categories = {
        category.id: category
        for category in document.categories
        if str(category.name) in supercategory_names and category.is_root
    }
    for annotation in document.annotations if root_categories else ():
        for instance in annotation.segments_info or (annotation,):
            if instance.category_id in root_categories:
                del root_categories[instance.category_id]
    return root_categories


def reject_incomplete_files(source: LabelSource) -> None:
    """For a source that matches no format, raise an error that names its missing COCO fields."""
    for file in source.find_files(*_SUFFIXES):
        if not source.is_directory or b'"images"' in read_leading_bytes(file):
            _parse_document(source, file)
            cause = "lists images, but has no annotations with a category_id"
            raise FoveateError(file, cause, "Pass the annotation file, such as instances.json")


def _lists_coco_images(source: LabelSource, file: Path) -> bool:
    text = source.read_text(file)
    return '"images"' in text and '"file_name"' in text


def _parse_document(source: LabelSource, file: Path) -> _Document:
    try:
        document = parse_json(file, source.read_text(file), _Document)
    except MalformedDocumentError as error:
        remedy = "Provide a JSON object with lists of images, annotations and categories"
        raise FoveateError(file, f"is not a COCO annotation file ({error})", remedy) from error
    if not document.categories and any(instance.caption for instance in document.annotations):
        cause = "contains captions, not classes"
        raise FoveateError(file, cause, "Pass the file with categories, such as instances.json")
    _qualify_shared_names(document.categories)
    return document


def _qualify_shared_names(categories: list[Category]) -> None:
    """Prefix, in place, a name that occurs under several supercategories: animal/other."""
    leaf_categories = [category for category in categories if not category.is_root]
    name_counts = Counter(
        name for name, _ in {(c.class_name, str(c.supercategory)) for c in leaf_categories}
    )
    for category in leaf_categories:
        if name_counts[category.class_name] > 1:
            category.name = f"{category.supercategory}/{category.name}"


def _build_samples(source: LabelSource, file: Path, document: _Document) -> list[Sample]:
    file_names_by_id: dict[str, str] = {}
    for image in document.images:
        if (
            other_name := file_names_by_id.setdefault(str(image.id), image.file_name)
        ) != image.file_name:
            cause = (
                f"gives several images the same id ({image.id}: {other_name}, {image.file_name})"
            )
            raise FoveateError(file, cause, "Assign each image a unique id")
    class_names = _get_class_names(file, document.categories)
    # Segmentations are most of a file, so they are parsed only if an annotation needs its mask.
    get_segmentations = cache(lambda: _parse_segmentations(source, file))
    boxes_by_image_id, tags_without_box = defaultdict(list), defaultdict(set)
    for index, annotation in enumerate(document.annotations):
        location = f"{file}, annotations[{index}]"
        segments = annotation.segments_info
        for instance in (annotation,) if segments is None else segments:
            if instance.category_id is None or instance.category_id not in class_names:
                cause = f"has the unknown category_id {instance.category_id}"
                raise FoveateError(location, cause, "Use an id from 'categories'")
            name, rotation = class_names[instance.category_id], _get_rotation(location, instance)
            needs_segmentation = rotation or not any(instance.bbox or ())
            segmentation = get_segmentations()[index].segmentation if needs_segmentation else None
            if corners := get_annotation_corners(location, instance.bbox, rotation, segmentation):
                box = Box(name, corners, instance.is_difficult, bool(instance.iscrowd))
                boxes_by_image_id[str(annotation.image_id)].append(box)
            else:
                tags_without_box[str(annotation.image_id)].add(name)
    splits = source.infer_splits_from_name(file)
    file_names = [image.file_name.strip() for image in document.images]
    paths = source.resolve_images({file: file_names})[file]
    samples = []
    for image in document.images:
        path, size = paths[image.file_name.strip()], parse_declared_size(image.width, image.height)
        sample = build_box_sample(
            path, boxes_by_image_id.get(str(image.id), ()), splits, size, image.id
        )
        if tags := tags_without_box.get(str(image.id)):
            # An annotation without a box still tags the image, but leaves its boxes incomplete.
            sample = replace(sample, tags=sample.tags | tags, boxes=None)
        samples.append(sample)
    return samples


def _get_class_names(file: Path, categories: list[Category]) -> dict[int, str]:
    names_by_id: dict[int, str] = {}
    for index, category in enumerate(categories):
        location = f"{file}, categories[{index}]"
        if not category.class_name:
            raise FoveateError(location, "has no name", "Add the class name")
        if names_by_id.setdefault(category.id, category.class_name) != category.class_name:
            cause = f"has the same id as {names_by_id[category.id]!r} ({category.id})"
            raise FoveateError(location, cause, "Assign each category a unique id")
    return names_by_id


def _parse_segmentations(source: LabelSource, file: Path) -> list[_SegmentationEntry]:
    try:
        return parse_json(file, source.read_text(file), _SegmentationDocument).annotations
    except MalformedDocumentError as error:
        remedy = "Write each segmentation as polygons or RLE, or add a bbox to every annotation"
        raise FoveateError(file, f"has an invalid segmentation ({error})", remedy) from error


def _get_rotation(location: str, annotation: _Instance) -> float:
    value = annotation.get_attribute("rotation")
    try:
        return float(value or 0)
    except (TypeError, ValueError, OverflowError) as error:
        cause = f"has attributes.rotation={value!r}"
        raise FoveateError(location, cause, "Write an angle in degrees") from error


def _report_unlisted_images(file: Path, document: _Document) -> list[str]:
    annotated_ids = {str(annotation.image_id) for annotation in document.annotations}
    unlisted_ids = sorted(annotated_ids - {str(image.id) for image in document.images})
    return format_diagnostic(
        f"Skipped image ids that {file.name} annotates but does not list", unlisted_ids
    )
