"""CreateML JSON: a list of images, whose boxes are a center, a width and a height in pixels."""

import re
from pathlib import Path

import msgspec

from foveate.data.dataset import Box, Dataset, Sample
from foveate.data.labels.documents import MalformedDocumentError, parse_json
from foveate.data.labels.source import LabelSource
from foveate.data.labels.text import read_leading_bytes
from foveate.data.names import normalize_class_name
from foveate.data.readers.boxes import build_box_sample, validate_coordinates
from foveate.errors import FoveateError

_LIST_START = re.compile(rb"\W*?\[\s*\{")
_LABEL_STUDIO_KEY = re.compile(rb'"data"\s*:')
_IMAGE_KEY = re.compile(rb'"image(filename)?"\s*:\s*"', re.IGNORECASE)
_ANNOTATIONS_KEY = re.compile(rb'"annotations?"\s*:\s*\[\s*(\]|\{\s*"(label|coordinates|type)")')


class _Coordinates(msgspec.Struct, gc=False):
    x: float
    y: float
    width: float
    height: float


class _Annotation(msgspec.Struct, gc=False):
    label: str | int
    coordinates: _Coordinates


class _Entry(msgspec.Struct):
    """One image with its annotations. Apple and the labeling tools use different key names."""

    image: str = ""
    imagefilename: str = ""
    image_filename: str = msgspec.field(default="", name="imageFilename")
    annotations: list[_Annotation] | None = None
    annotation: list[_Annotation] | None = None

    @property
    def file_name(self) -> str:
        return (self.image or self.imagefilename or self.image_filename).strip()


def find_files(source: LabelSource) -> list[Path]:
    """Return the CreateML files: one per split, or one per image as labelImg writes them."""
    files = [*filter(_is_createml, source.find_files(".json", ".json.gz"))]
    source.require_one_file_per_split(
        [file for file in files if len(source.read_cached(_parse_entries, file)) > 1]
    )
    return files


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    samples = [sample for file in files for sample in _read_samples(source, file)]
    classes = sorted({tag for sample in samples for tag in sample.tags})
    return Dataset(source.path, "CreateML", tuple(classes), tuple(samples))


def _is_createml(file: Path) -> bool:
    leading_bytes = read_leading_bytes(file)
    if not _LIST_START.match(leading_bytes) or _LABEL_STUDIO_KEY.search(leading_bytes):
        return False
    is_truncated_entry = b'"coordinates"' in leading_bytes and b'"label"' in leading_bytes
    return bool(
        _ANNOTATIONS_KEY.search(leading_bytes)
        and (_IMAGE_KEY.search(leading_bytes) or is_truncated_entry)
    )


def _parse_entries(source: LabelSource, file: Path) -> list[_Entry]:
    try:
        return parse_json(file, source.read_text(file), list[_Entry])
    except MalformedDocumentError as error:
        remedy = "Add 'label' and 'coordinates' (x, y, width, height) to each annotation"
        raise FoveateError(file, f"is not CreateML JSON ({error})", remedy) from error


def _read_samples(source: LabelSource, file: Path) -> list[Sample]:
    entries = source.read_cached(_parse_entries, file)
    file_names = [entry.file_name for entry in entries]
    if len(entries) == 1 and source.find_sidecar_images(file):
        paths = {file_names[0]: source.resolve_sidecar_image(file, file_names[0])}
        splits = source.infer_splits_from_directory(file)
    else:
        paths = source.resolve_images({file: file_names})[file]
        splits = source.infer_splits_from_name(file)
    samples = []
    for index, entry in enumerate(entries):
        location = f"{file}, entry {index}"
        annotations = entry.annotation if entry.annotations is None else entry.annotations
        if not entry.file_name or annotations is None:
            cause = "has no 'annotations'" if entry.file_name else "has no 'image'"
            raise FoveateError(location, cause, "Add 'image' and 'annotations' to each entry")
        boxes = [_convert_annotation(location, annotation) for annotation in annotations]
        samples.append(build_box_sample(paths[entry.file_name], boxes, splits))
    return samples


def _convert_annotation(location: str, annotation: _Annotation) -> Box:
    if not (name := normalize_class_name(str(annotation.label))):
        raise FoveateError(location, "has an annotation with an empty label", "Add the class name")
    x, y, width, height = values = msgspec.structs.astuple(annotation.coordinates)
    validate_coordinates(location, values)
    return Box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
