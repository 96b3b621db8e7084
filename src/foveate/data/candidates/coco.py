"""Reading candidate boxes from COCO results, or from a COCO file with scored annotations."""

import re
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from foveate.console import format_items
from foveate.data.candidates.table import CandidateTable, ImageRecord, check_candidate_count
from foveate.data.labels.documents import MalformedDocumentError, parse_json
from foveate.data.labels.text import read_text
from foveate.data.readers.boxes import parse_declared_size
from foveate.data.readers.coco import Category, ImageEntry
from foveate.errors import FoveateError


class _ScoredAnnotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]
    bbox: tuple[float, float, float, float]
    score: float
    file_name: str | None = None


class _ImageListDocument(msgspec.Struct):
    images: list[ImageEntry]
    categories: list[Category] = []


class _ScoredDocument(msgspec.Struct):
    annotations: list[_ScoredAnnotation]
    images: list[ImageEntry] = []
    categories: list[Category] = []


def read_coco_candidates(file: Path) -> CandidateTable:
    text = read_text(file)
    check_candidate_count(file, text.count('"score"'))
    is_document = text.lstrip().startswith("{")
    if is_document:
        document = _parse_document(file, _ScoredDocument, text)
    else:
        document = _ScoredDocument(_parse_document(file, list[_ScoredAnnotation], text))
    rows, records_by_id = document.annotations, _map_image_records_by_id(file, document.images)
    # Some tools write file_name in every row.
    file_names: dict[int | str, str | None] = {}
    for row_number, row in enumerate(rows, 1):
        if file_names.setdefault(row.image_id, row.file_name) != row.file_name:
            cause = f"has a different file_name for image_id {row.image_id} than an earlier row"
            raise FoveateError(f"{file}, row {row_number}", cause, "Assign each image a unique id")
    for image_id, name in file_names.items():
        records_by_id.setdefault(str(image_id), ImageRecord(image_id, name))
    indices_by_key = {key: index for index, key in enumerate(records_by_id)}
    indices_by_id = {image_id: indices_by_key[str(image_id)] for image_id in file_names}
    boxes = np.fromiter(chain.from_iterable([row.bbox for row in rows]), float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return CandidateTable(
        source=file,
        format="COCO with scores" if is_document else "COCO results",
        images=list(records_by_id.values()),
        image_indices=np.array([indices_by_id[row.image_id] for row in rows], np.int64),
        labels=np.array([row.category_id for row in rows], np.int64),
        boxes=boxes,
        scores=np.array([row.score for row in rows], float),
        format_location=lambda row: f"{file}, row {row + 1}",
        class_names={category.id: category.class_name for category in document.categories},
    )


def read_image_records(file: Path) -> list[ImageRecord]:
    """Return the images of a COCO file, with or without annotations."""
    document = _parse_document(file, _ImageListDocument, read_text(file))
    return list(_map_image_records_by_id(file, document.images).values())


def read_category_ids(file: Path, class_names: Collection[str]) -> dict[str, int]:
    """Return the category id of each of `class_names` in a COCO `file`, or {} if none is found."""
    categories = _parse_document(file, _ImageListDocument, read_text(file)).categories
    ids_by_name = {category.class_name.casefold(): category.id for category in categories}
    ids_by_name |= {category.class_name: category.id for category in categories}
    matched_ids = {
        name: ids_by_name[key]
        for name in class_names
        for key in (name.casefold(), name)
        if key in ids_by_name
    }
    if matched_ids and (missing_names := [name for name in class_names if name not in matched_ids]):
        cause = f"lacks the categories {format_items(missing_names)}"
        raise FoveateError(file, cause, "Add these names to 'categories'")
    return matched_ids


def _map_image_records_by_id(file: Path, images: list[ImageEntry]) -> dict[str, ImageRecord]:
    records = {
        str(image.id): ImageRecord(
            image.id, image.file_name, parse_declared_size(image.width, image.height)
        )
        for image in images
    }
    if len(records) < len(images):
        raise FoveateError(file, "has duplicate image ids", "Assign each image a unique id")
    return records


def _parse_document[Parsed](file: Path, schema: type[Parsed], text: str) -> Parsed:
    try:
        return parse_json(file, text, schema)
    except MalformedDocumentError as error:
        match = re.search(r"\$(?:\.annotations)?\[(\d+)\]", str(error))
        remedy = "Pass a JSON list of image_id, category_id, bbox [x, y, width, height] and score"
        if schema is _ImageListDocument:
            remedy = "Pass a COCO file that lists the images, or the image directory"
        location = f"{file}, row {int(match[1]) + 1}" if match else file
        cause = f"does not match the expected schema ({error})"
        raise FoveateError(location, cause, remedy) from error
