"""Pascal VOC: an XML file for each image, with splits in ImageSets/Main or as directories."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from foveate.data.dataset import Box, BoxXYXY, Dataset, Sample
from foveate.data.labels.documents import parse_xml
from foveate.data.labels.source import LabelSource
from foveate.data.labels.split_lists import apply_split_lists
from foveate.data.labels.text import read_leading_bytes
from foveate.data.labels.versions import select_label_version
from foveate.data.names import normalize_class_name
from foveate.data.readers.boxes import (
    build_box_sample,
    compute_bounding_box,
    parse_declared_size,
    rotate_box,
)
from foveate.data.readers.xml_values import get_element_text, parse_element_number
from foveate.errors import FoveateError

_ROOT_TAG = re.compile(rb"<(\w+:)?annotation[\s>]")


def find_files(source: LabelSource) -> list[Path]:
    """Return every XML file in a directory with a VOC file, so that corrupt files are reported."""
    files = source.find_files(".xml")
    directories = set()
    for file in files:
        if file.parent not in directories and _ROOT_TAG.search(read_leading_bytes(file)):
            directories.add(file.parent)
    return [file for file in files if file.parent in directories]


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    samples_by_file = {file: _read_sample(source, file) for file in files}
    image_paths = {file: sample.path for file, sample in samples_by_file.items()}
    files, diagnostics = select_label_version(source, image_paths)
    samples = [samples_by_file[file] for file in files]
    samples, split_diagnostics = apply_split_lists(source, samples, files)
    classes = tuple(sorted({box.class_name for sample in samples for box in sample.boxes or ()}))
    return Dataset(
        source.path,
        "Pascal VOC",
        classes,
        tuple(samples),
        diagnostics=(*diagnostics, *split_diagnostics),
    )


def _read_sample(source: LabelSource, file: Path) -> Sample:
    annotation = read_annotation(source, file)
    objects = annotation.findall("object") or annotation.findall("objects/object")
    boxes = [_read_box(file, element) for element in objects]
    size = (parse_element_number(file, annotation, f"size/{key}", 0) for key in ("width", "height"))
    image_path = source.resolve_sidecar_image(file, get_element_text(annotation, "filename"))
    infer_splits = source.infer_splits_from_directory
    splits = infer_splits(file) or infer_splits(image_path)
    return build_box_sample(image_path, boxes, splits, parse_declared_size(*size), file.stem)


def read_annotation(source: LabelSource, file: Path) -> Element:
    root = parse_xml(file, source.read_text(file))
    if root.tag != "annotation":
        cause = f"has the root element <{root.tag}>, not <annotation>"
        raise FoveateError(file, cause, "Move the file out of the label directory")
    return root


def _read_box(file: Path, element: Element) -> Box:
    name = normalize_class_name(get_element_text(element, "name"))
    if not name:
        raise FoveateError(file, "has an <object> with no <name>", "Add the class name")
    corners = _read_corners(file, element)
    # CVAT writes the unrotated box, and its rotation in degrees as an attribute.
    for attribute in element.iterfind("attributes/attribute"):
        if get_element_text(attribute, "name") == "rotation":
            corners = rotate_box(file, corners, parse_element_number(file, attribute, "value", 0))
    is_difficult = get_element_text(element, "difficult").lower() in ("1", "1.0", "true", "yes")
    return Box(name, corners, difficult=is_difficult)


def _read_corners(file: Path, element: Element) -> BoxXYXY:
    if (
        rotated_box := element.find("robndbox")
    ) is not None:  # roLabelImg: the angle is in radians.
        field_names = "cx", "cy", "w", "h", "angle"
        x, y, width, height, angle = (
            parse_element_number(file, rotated_box, key) for key in field_names
        )
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return rotate_box(file, corners, math.degrees(angle))
    if element.find("bndbox") is None and (polygon := element.find("polygon")) is not None:
        vertex_numbers = [child.tag[1:] for child in polygon if re.fullmatch(r"x\d+", child.tag)]
        points = [
            (
                parse_element_number(file, polygon, f"x{i}"),
                parse_element_number(file, polygon, f"y{i}"),
            )
            for i in vertex_numbers
        ]
        return compute_bounding_box(file, points)
    xmin, ymin, xmax, ymax = (
        parse_element_number(file, element, f"bndbox/{key}")
        for key in ("xmin", "ymin", "xmax", "ymax")
    )
    # VOC coordinates are 1-based and inclusive, so xmin=1, xmax=10 spans 10 pixels.
    return max(xmin - 1, 0.0), max(ymin - 1, 0.0), xmax, ymax
