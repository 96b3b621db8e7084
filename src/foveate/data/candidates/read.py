"""Reading the file or directory of --candidates, and attaching image paths and sizes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from foveate.data.candidates.coco import read_coco_candidates, read_image_records
from foveate.data.candidates.join import match_images
from foveate.data.candidates.table import CandidateTable, ImageRecord, get_image_stem
from foveate.data.candidates.yolo import read_yolo_candidates
from foveate.data.file_search import find_images
from foveate.data.image import read_upright_size
from foveate.errors import FoveateError


def read_candidates(source: Path) -> CandidateTable:
    if not source.exists():
        raise FoveateError(source, "does not exist", "Check the path given to --candidates")
    return read_yolo_candidates(source) if source.is_dir() else read_coco_candidates(source)


def attach_images(table: CandidateTable, image_source: Path) -> CandidateTable:
    """Return `table` in pixels, with image paths and sizes from a COCO file or a directory."""
    if not image_source.exists():
        raise FoveateError(image_source, "does not exist", "Check the path given to --images")
    if image_source.is_dir():
        reference_images = [
            ImageRecord(get_image_stem(path), str(path)) for path in find_images(image_source)
        ]
    else:
        reference_images = read_image_records(image_source)
    indices, _ = match_images(table, reference_images, image_source)
    records = [
        record
        if index is None
        else _merge_image_records(table, record, reference_images[index], image_source)
        for record, index in zip(table.images, indices, strict=True)
    ]
    if not table.is_normalized:
        return replace(table, images=records)
    boxes = table.boxes * _get_box_scales(records, image_source)[table.image_indices]
    return replace(table, images=records, boxes=boxes, is_normalized=False)


def _merge_image_records(
    table: CandidateTable, record: ImageRecord, reference: ImageRecord, image_source: Path
) -> ImageRecord:
    size = read_upright_size(Path(str(reference.name))) if image_source.is_dir() else reference.size
    return ImageRecord(reference.id if table.is_normalized else record.id, reference.name, size)


def _get_box_scales(records: Sequence[ImageRecord], image_source: Path) -> np.ndarray:
    for record in records:
        if record.size is None and record.id != record.name:
            cause = f"has no size for {record.name}, whose boxes are normalized"
            raise FoveateError(image_source, cause, "Add its width and height")
    return np.tile([record.size or (1, 1) for record in records], 2)
