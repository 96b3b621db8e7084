"""VGG Image Annotator 1 and 2: the JSON and CSV exports and the project file, in pixels."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec

from foveate.data.dataset import Box, Dataset
from foveate.data.labels.documents import MalformedDocumentError, parse_json
from foveate.data.labels.source import LabelSource
from foveate.data.labels.text import read_leading_bytes
from foveate.data.readers.boxes import (
    Point,
    compute_bounding_box,
    compute_ellipse_bounds,
    validate_coordinates,
)
from foveate.data.readers.image_annotations import (
    ImageAnnotations,
    build_annotated_dataset,
    drop_unannotated_frames,
)
from foveate.data.readers.tables import table_files
from foveate.data.readers.tables.json_records import build_table, parse_cell
from foveate.data.readers.tables.split_columns import SplitColumns
from foveate.data.readers.tables.table import Table, concatenate_tables, normalize_column_name
from foveate.data.readers.via_attributes import read_file_tags, read_region_classes
from foveate.errors import FoveateError

_FORMAT_SIGNATURE = re.compile(
    rb'"(_via_settings|_via_img_metadata|shape_attributes|file_attributes)"\s*:'
)
_IMAGE_COLUMN = "VIA filename"


class _Shape(msgspec.Struct):
    name: str = ""
    x: float = math.nan
    y: float = math.nan
    width: float = math.nan
    height: float = math.nan
    cx: float = math.nan
    cy: float = math.nan
    r: float = math.nan
    rx: float = math.nan
    ry: float = math.nan
    theta: float = 0
    all_points_x: list[float] = []
    all_points_y: list[float] = []


class _Region(msgspec.Struct):
    shape_attributes: _Shape
    region_attributes: dict[str, Any] = {}


class _ImageEntry(msgspec.Struct):
    filename: str
    regions: list[_Region] | dict[str, _Region] = []  # VIA 1 keys regions by index.
    file_attributes: dict[str, Any] = {}

    def get_regions(self) -> list[_Region]:
        return list(self.regions.values()) if isinstance(self.regions, dict) else self.regions


_Export: Any = dict[str, _ImageEntry] | list[_ImageEntry]


class _Attribute(msgspec.Struct):
    options: dict[str, str] = {}


class _Project(msgspec.Struct):
    images: dict[str, _ImageEntry] = msgspec.field(name="_via_img_metadata")
    attributes: dict[str, dict[str, _Attribute]] = msgspec.field(
        name="_via_attributes", default_factory=dict
    )


def find_files(source: LabelSource) -> list[Path]:
    files = source.find_files(".json", ".json.gz")
    return source.require_one_file_per_split(
        [file for file in files if _FORMAT_SIGNATURE.search(read_leading_bytes(file))]
    )


def find_table_files(source: LabelSource) -> list[Path]:
    return table_files.find_export_tables(
        source, lambda table: "region shape attributes" in map(normalize_column_name, table.columns)
    )


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    return _build_dataset(source, {file: _parse_json(source, file) for file in files})


def read_table_files(source: LabelSource, files: list[Path]) -> Dataset:
    return _build_dataset(
        source, {f: _parse_table(table_files.read_tables(source, [f])) for f in files}
    )


def _parse_json(source: LabelSource, file: Path) -> list[_ImageEntry]:
    text = source.read_text(file)
    try:
        if '"_via_img_metadata"' not in text:
            images = parse_json(file, text, _Export)
            return list(images.values()) if isinstance(images, dict) else images
        project = parse_json(file, text, _Project)
    except MalformedDocumentError as error:
        cause = f"is not a VIA export ({error})"
        raise FoveateError(file, cause, "Export the annotations again from VIA 2") from error
    for image in project.images.values():
        _replace_option_ids(image.file_attributes, project.attributes.get("file", {}))
        for region in image.get_regions():
            _replace_option_ids(region.region_attributes, project.attributes.get("region", {}))
    return list(project.images.values())


def _replace_option_ids(values: dict[str, Any], attributes: dict[str, _Attribute]) -> None:
    """Replace the numeric option ids in `values`, in place, by their descriptions."""
    for name in values.keys() & attributes.keys():
        value, options = values[name], attributes[name].options
        descriptions = {key: text for key, text in options.items() if key.isdecimal() and text}
        if isinstance(value, dict):
            values[name] = {
                descriptions.get(key, key): is_checked for key, is_checked in value.items()
            }
        elif isinstance(value, str):
            values[name] = descriptions.get(value, value)


def _parse_table(table: Table) -> list[_ImageEntry]:
    """Return the image entries of a VIA CSV. Each row is a region, or an image without regions."""
    columns_by_name = {normalize_column_name(column): column for column in table.columns}
    images_by_name: dict[str, _ImageEntry] = {}
    for row in table.rows:
        file_name = row.get_cell(columns_by_name.get("filename", ""))
        try:
            file_attributes, shape, region_attributes = (
                msgspec.convert(
                    parse_cell(row.get_cell(columns_by_name.get(key, ""))) or {}, dict[str, Any]
                )
                for key in ("file attributes", "region shape attributes", "region attributes")
            )
            region = _Region(msgspec.convert(shape, _Shape, strict=False), region_attributes)
        except msgspec.ValidationError as error:
            cause = f"is not a row of a VIA export, whose attributes are JSON objects ({error})"
            raise FoveateError(row.location, cause, "Export the annotations again") from error
        image = images_by_name.setdefault(file_name, _ImageEntry(file_name, [], file_attributes))
        image.get_regions().extend([region] if shape else [])
    return list(images_by_name.values())


def _build_dataset(source: LabelSource, images_by_file: dict[Path, list[_ImageEntry]]) -> Dataset:
    images = [
        (file, image) for file, file_images in images_by_file.items() for image in file_images
    ]
    if not images:
        return build_annotated_dataset(source, "VIA", [])
    tables = [
        build_table(
            file,
            enumerate(({**i.file_attributes, _IMAGE_COLUMN: i.filename} for i in file_images), 1),
        )
        for file, file_images in images_by_file.items()
    ]
    file_table = concatenate_tables(tables)
    regions = [region for _, image in images for region in image.get_regions()]
    region_table = build_table(
        file_table.file, enumerate((r.region_attributes for r in regions), 1)
    )
    split_columns = SplitColumns(source, file_table, _IMAGE_COLUMN)
    tags, tag_diagnostics = read_file_tags(
        source, file_table, split_columns.other_columns, region_table
    )
    region_classes, class_diagnostics = read_region_classes(source, region_table)

    paths = split_columns.resolve_image_paths()
    splits_by_path = {
        path: names for path, names, _, _ in split_columns.group_by_image(tags, paths)
    }
    frames_by_file: dict[Path, list[ImageAnnotations]] = {file: [] for file in images_by_file}
    region_class_iterator = iter(region_classes)
    for (file, image), path, image_tags in zip(images, paths, tags, strict=True):
        if path is None:
            raise FoveateError(
                file, "has an entry with no filename", "Set 'filename' to the image's file name"
            )
        annotations = ImageAnnotations(path, splits_by_path[path], tags=set(image_tags))
        location = f"{file}, image {image.filename}"
        for region in image.get_regions():
            names = next(region_class_iterator)
            points = _compute_shape_points(location, region.shape_attributes)
            if names and points is not None:
                annotations.boxes += [
                    Box(name, compute_bounding_box(location, points)) for name in names
                ]
            else:
                annotations.skipped_shapes.append(region.shape_attributes.name)
        frames_by_file[file].append(annotations)
    annotated_images, diagnostics = drop_unannotated_frames(source, frames_by_file.values())
    return build_annotated_dataset(
        source,
        "VIA",
        annotated_images,
        diagnostics=[*class_diagnostics, *tag_diagnostics, *diagnostics],
    )


def _compute_shape_points(location: str, shape: _Shape) -> list[Point] | None:
    """Return points whose bounding box is that of `shape`, or None if it has no area."""
    match shape.name.strip():
        case "rect":
            return [(shape.x, shape.y), (shape.x + shape.width, shape.y + shape.height)]
        case "circle":
            return compute_ellipse_bounds((shape.cx, shape.cy), (shape.r, shape.r), 0)
        case "ellipse":
            validate_coordinates(location, [shape.theta])
            degrees = math.degrees(shape.theta)
            return compute_ellipse_bounds((shape.cx, shape.cy), (shape.rx, shape.ry), degrees)
        case "polygon":
            if len(shape.all_points_x) != len(shape.all_points_y):
                cause = "has a polygon whose all_points_x and all_points_y differ in length"
                raise FoveateError(location, cause, "Redraw or delete the polygon")
            return list(zip(shape.all_points_x, shape.all_points_y, strict=True))
    return None
