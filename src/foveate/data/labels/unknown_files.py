"""Label files that no reader recognizes, which must not be mistaken for the absence of labels."""

import re
from collections.abc import Mapping
from pathlib import Path

from foveate.console import format_items
from foveate.data.labels.source import LABEL_DIRECTORY_NAMES, LabelSource
from foveate.data.labels.text import read_leading_bytes
from foveate.errors import FoveateError

_TEXT_SUFFIXES = (
    *(".txt", ".xml", ".json", ".jsonl", ".ndjson", ".geojson", ".csv", ".tsv", ".yaml", ".yml"),
    *(".manifest", ".lst", ".pts", ".ann", ".anno", ".label", ".labels", ".lab", ".gt", ".odgt"),
    *(".bbox", ".boxes", ".box"),
)
_BINARY_SUFFIXES = (
    *(".mat", ".npy", ".npz", ".pkl", ".pickle", ".h5", ".hdf5", ".parquet", ".arrow"),
    *(".tfrecord", ".record", ".xls", ".ods", ".roi", ".shp", ".db", ".sqlite", ".sqlite3"),
)
_DOCUMENTATION_NAME_PATTERN = re.compile(
    r"readme|licen[cs]e(?!.?plate)|credits|attribution|sample_?submission|md5|sha\d|(sources?|urls?)\.txt"
    r"|predictions?\."
)
_LABEL_FILE_NAME_PATTERN = re.compile(
    r"anno|label|ground_?truth|(^|[\W_])gt($|[\W_])|^metadata\.parquet"
)
_LABEL_AFFIX_PATTERN = re.compile(r"^gt[_-]|[_.-](gt|labels?|ann|annotations?|b?box(es)?)$")
_TOKEN_PATTERN = re.compile(r"[^\s\"',;:<>=/\\|]+")
# Oxford Pets has 3 stray .mat files among 7,390 images.
_MAX_IGNORED_BINARY_FRACTION = 0.01
_LIST_LINE_PATTERN = re.compile(r"(?P<image>.+?)\s+(?P<label>\S+)(\s+-?\d+){0,2}")
_COORDINATES_PATTERN = re.compile(r"(?<!\S)(-?[\d.]+[ \t,;]+){3}-?\d")


def find_sidecar_files(source: LabelSource, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the files named after an image: a.txt, a.jpg.json or gt_a.txt for a.jpg."""
    if not (files := source.find_files(*suffixes)):
        return []
    image_paths = source.list_images(source.image_directory or source.root)
    image_names = {name.lower() for path in image_paths for name in (path.name, path.stem)}
    return [
        file
        for file in files
        if (stem := file.stem.lower()) in image_names
        or _LABEL_AFFIX_PATTERN.sub("", stem) in image_names
    ]


def reject_unknown_label_files(source: LabelSource, class_names: Mapping[Path, str]) -> None:
    """Raise if unread files appear to contain labels other than the images' `class_names`."""
    image_paths = source.list_images(source.path)
    files = find_sidecar_files(source, _TEXT_SUFFIXES)
    binary_files = find_sidecar_files(source, _BINARY_SUFFIXES)
    if len(binary_files) > _MAX_IGNORED_BINARY_FRACTION * len(image_paths):
        files += binary_files
    if not files:
        # A bare number or a short word in a text is not evidence of an image's stem.
        image_names = {path.name for path in image_paths}
        image_names |= {path.stem for path in image_paths if re.search(r"\D\d|\d\D", path.stem)}
        model_directories = {file.parent for file in source.find_files(".safetensors")}
        files = [
            file
            for file in source.find_files(*_TEXT_SUFFIXES, *_BINARY_SUFFIXES)
            if model_directories.isdisjoint(file.parents)
            and _is_probable_label_file(source, file, image_names)
            if not _is_redundant_image_list(source, file, class_names)
        ]
    if files:
        file_names = format_items([*map(source.format_path, files)], 3)
        cause = f"has label files in an unknown format ({file_names})"
        remedy = (
            "Convert them to COCO, Pascal VOC, YOLO or a CSV table. If they are not labels, "
            "move them out of this directory or specify the image directory"
        )
        raise FoveateError(source.path, cause, remedy)


def _is_probable_label_file(source: LabelSource, file: Path, image_names: set[str]) -> bool:
    name = file.name.lower()
    if _DOCUMENTATION_NAME_PATTERN.match(name):
        return False
    directories = file.parent.parts[len(source.path.parts) :]
    is_in_label_directory = any(part.lower() in LABEL_DIRECTORY_NAMES for part in directories)
    if name.endswith(_BINARY_SUFFIXES):
        return is_in_label_directory or bool(_LABEL_FILE_NAME_PATTERN.search(name))
    leading_text = read_leading_bytes(file).decode(errors="replace")
    if "annotation" in name or (is_in_label_directory and not name.endswith(".txt")):
        return True
    return not image_names.isdisjoint(_TOKEN_PATTERN.findall(leading_text))


def _is_redundant_image_list(
    source: LabelSource, file: Path, class_names: Mapping[Path, str]
) -> bool:
    """Whether `file` only lists images, with no labels or labels that match `class_names`."""
    if file.suffix.lower() != ".txt" or _COORDINATES_PATTERN.search(source.read_text(file)):
        return False
    label_class_pairs, has_unlabeled_lines = set(), False
    for line in source.read_lines(file):
        if source.find_matching_images(line, file):
            has_unlabeled_lines = True
        elif (match := _LIST_LINE_PATTERN.fullmatch(line)) and (
            paths := source.find_matching_images(match["image"], file)
        ):
            label_class_pairs.add((match["label"], class_names.get(paths[0])))
    if not label_class_pairs:
        return has_unlabeled_lines
    is_one_to_one = all(
        len(set(column)) == len(label_class_pairs)
        for column in zip(*label_class_pairs, strict=True)
    )
    return is_one_to_one and all(
        name and (label.isdigit() or label == name) for label, name in label_class_pairs
    )
