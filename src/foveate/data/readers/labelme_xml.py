"""The LabelMe web tool: an XML file for each image, like Pascal VOC's but with polygons."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from foveate.data.dataset import Box, Dataset
from foveate.data.labels.source import LabelSource
from foveate.data.labels.text import read_leading_bytes
from foveate.data.names import normalize_class_name
from foveate.data.readers import voc
from foveate.data.readers.boxes import Point, compute_bounding_box, parse_declared_size
from foveate.data.readers.image_annotations import ImageAnnotations, build_annotated_dataset
from foveate.data.readers.xml_values import get_element_text, parse_element_number

_FORMAT_SIGNATURE = re.compile(rb"<(\w+:)?(imagesize|pt|segm)>")


def find_files(source: LabelSource) -> list[Path]:
    """Return the XML files if the first with a shape or size is LabelMe XML, not Pascal VOC."""
    files = voc.find_files(source)
    for leading_bytes in map(read_leading_bytes, files):
        if b"bndbox>" in leading_bytes:
            break
        if _FORMAT_SIGNATURE.search(leading_bytes):
            return files
    return []


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    return build_annotated_dataset(
        source, "LabelMe XML", [_read_image_annotations(source, file) for file in files]
    )


def _read_image_annotations(source: LabelSource, file: Path) -> ImageAnnotations:
    annotation = voc.read_annotation(source, file)
    size = (
        parse_element_number(file, annotation, f"imagesize/{key}", 0) for key in ("ncols", "nrows")
    )
    image_path = source.resolve_sidecar_image(file, get_element_text(annotation, "filename"))
    annotations = ImageAnnotations(
        image_path, source.infer_splits_from_directory(file), parse_declared_size(*size)
    )
    for element in annotation.iterfind("object"):
        if get_element_text(element, "deleted").lower() in ("1", "true", "yes"):
            continue
        name = normalize_class_name(get_element_text(element, "name"))
        points = _parse_shape_points(file, element)
        if name and len(points) != 1:
            annotations.boxes.append(Box(name, compute_bounding_box(file, points)))
        else:
            annotations.skipped_shapes.append("object")
    return annotations


def _parse_shape_points(file: Path, element: Element) -> list[Point]:
    def parse_point(parent: Element, x_tag: str, y_tag: str) -> Point:
        return parse_element_number(file, parent, x_tag), parse_element_number(file, parent, y_tag)

    if (mask_box := element.find("segm/box")) is not None:
        return [parse_point(mask_box, "xmin", "ymin"), parse_point(mask_box, "xmax", "ymax")]
    return [parse_point(corner, "x", "y") for corner in element.iterfind("polygon/pt")]
