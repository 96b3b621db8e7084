"""The class names and splits of a YOLO data set, from data.yaml or a names file (classes.txt)."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError, model_validator

from foveate.console import format_items
from foveate.data.diagnostics import format_diagnostic
from foveate.data.file_search import is_image_file, list_directory_files
from foveate.data.labels.documents import MalformedDocumentError, parse_yaml
from foveate.data.labels.path_index import iterate_path_suffixes
from foveate.data.labels.source import LabelSource
from foveate.data.labels.text import read_leading_bytes
from foveate.data.names import normalize_class_name
from foveate.data.split_names import search_split_name
from foveate.errors import FoveateError

YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_FILE_SUFFIXES = (".names", "classes.txt", "labels.txt", "_darknet.labels")
_BOX_ROW = re.compile(rb"\W*\d+(\.0*)?([ \t]+[-+.\deE]+){4,}[ \t]*([\r\n]|$)")
_YAML_KEY = re.compile(rb"""(?:^|[{,\xbf\xfe\xff\r])[ \t"']*(\w+)["']?[ \t]*:""", re.MULTILINE)
_ROBOFLOW_ENTRY = re.compile(r"\.\./(train|valid|test)/images/?")
_MAX_CLASS_COUNT = 1_000_000


class _DataYaml(BaseModel):
    names: list[str] | dict[int, str] = []
    nc: Annotated[int, Field(gt=0, le=_MAX_CLASS_COUNT)] | None = None
    path: str = ""
    train: str | list[str] = []
    val: str | list[str] = []
    valid: str | list[str] = []
    validation: str | list[str] = []
    test: str | list[str] = []
    kpt_shape: list[int] | None = None

    @model_validator(mode="before")
    @classmethod
    def drop_null_values(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value not in ("", "~", "null")}


@dataclass(frozen=True)
class ClassList:
    """Class `names` by index, and the `file` that declares them.

    `has_keypoints` is None if `kpt_shape` is absent, and False if it is [].
    """

    file: Path | None = None
    names: dict[int, str] = field(default_factory=dict)
    has_keypoints: bool | None = None


@dataclass(frozen=True)
class Manifest:
    """A parsed data.yaml.

    Attributes:
        root: The directory that the split entries are relative to.
        paths_by_split: The existing directories, image lists and images of each split.
        unresolved_splits: The splits that the file declares, but none of whose paths exists.
    """

    file: Path
    root: Path
    class_list: ClassList
    paths_by_split: dict[str, list[Path]]
    unresolved_splits: list[str]
    diagnostics: list[str]


class YoloLayout:
    """Finds the data.yaml or names file that applies to each directory of label files."""

    def __init__(self, source: LabelSource) -> None:
        self._source = source
        self._list_names_files = cache(
            lambda path: [*filter(is_class_names_file, list_directory_files(path))]
        )
        self.get_class_list = cache(self._find_class_list)
        self._read_names_file = cache(self._parse_names_file)
        self.diagnostics: list[str] = []

    @cached_property
    def manifests(self) -> list[Manifest]:
        return [_read_manifest(self._source, file) for file in _find_yaml_files(self._source)]

    def _find_class_list(self, directory: Path) -> ClassList:
        for manifest in self.manifests:
            if directory.is_relative_to(manifest.root):
                return self.get_manifest_class_list(manifest, directory)
        if len(self.manifests) == 1 and not self._find_enclosing_names_files(directory):
            return self.get_manifest_class_list(self.manifests[0], directory)
        return self._read_nearest_class_list(directory)

    def get_manifest_class_list(self, manifest: Manifest, directory: Path) -> ClassList:
        """Return the classes of `manifest`, or of a names file if `manifest` has only `nc`."""
        manifest_classes = manifest.class_list
        if all(name == str(index) for index, name in manifest_classes.names.items()):
            file_classes = self._read_nearest_class_list(directory)
            if len(file_classes.names) == len(manifest_classes.names):
                return ClassList(
                    file_classes.file, file_classes.names, manifest_classes.has_keypoints
                )
        for file in self._list_names_files(directory):
            if not self._read_names_file(file).names.items() <= manifest_classes.names.items():
                name = self._source.format_path(file)
                self.diagnostics.append(
                    f"{name} disagrees with {manifest.file.name} and is not used."
                )
        return manifest_classes

    def _read_nearest_class_list(self, directory: Path) -> ClassList:
        files = self._find_enclosing_names_files(directory)
        return self._merge_names_files(files) if files else self._shared_class_list

    def _find_enclosing_names_files(self, directory: Path) -> list[Path]:
        for parent in (directory, *directory.parents):
            if not parent.is_relative_to(self._source.root):
                break
            if files := self._list_names_files(parent):
                return files
        return []

    @cached_property
    def _shared_class_list(self) -> ClassList:
        files = self._source.find_files(*_NAMES_FILE_SUFFIXES)
        return self._merge_names_files([*filter(is_class_names_file, files)])

    def _merge_names_files(self, files: Sequence[Path]) -> ClassList:
        """Return the longest class list in `files`. Raise unless it contains all the others.

        labelImg appends to its names file, so an older copy may be a prefix of a newer one.
        """
        # classes.txt is what labelImg writes, beside the predefined_classes.txt that it reads.
        primary_files = [file for file in files if file.name.lower() == "classes.txt"]
        class_lists = [*map(self._read_names_file, primary_files or files)]
        longest_list = max(class_lists, key=lambda other: len(other.names), default=ClassList())
        if any(not other.names.items() <= longest_list.names.items() for other in class_lists):
            paths_text = format_items([*map(self._source.format_path, primary_files or files)])
            cause = f"has class name lists that disagree ({paths_text})"
            remedy = "Put one classes.txt in each directory of label files"
            raise FoveateError(self._source.path, cause, remedy)
        return longest_list

    def _parse_names_file(self, file: Path) -> ClassList:
        """Return the classes of `file`, indexed by line. A blank line is an unused index."""
        lines = re.split(r"\r*\n|\r", self._source.read_text(file).strip())
        numbered_matches = [
            re.fullmatch(rf"{i}[:,\s]\s*(\S.*)", line) for i, line in enumerate(lines)
        ]
        if all(numbered_matches):
            lines = [match[1] for match in numbered_matches if match]
        names = {index: name for index, name in enumerate(map(normalize_class_name, lines)) if name}
        heading = f"Class indices that are blank lines of {self._source.format_path(file)}"
        self.diagnostics += format_diagnostic(
            heading, [i for i in range(len(lines)) if i not in names]
        )
        return ClassList(file, names)


def starts_with_box_row(file: Path) -> bool:
    return bool(_BOX_ROW.match(read_leading_bytes(file)))


def is_class_names_file(file: Path) -> bool:
    """Whether `file` lists class names, unlike the label file of an image shelf_labels.jpg."""
    has_list_name = file.name.lower().endswith(_NAMES_FILE_SUFFIXES)
    return (
        has_list_name and bool(read_leading_bytes(file).strip()) and not starts_with_box_row(file)
    )


def _find_yaml_files(source: LabelSource) -> list[Path]:
    """Return the YAML file that is the source, or the outermost data.yaml of each data set."""
    files = source.find_files(*YAML_SUFFIXES)
    if not source.is_directory:
        return files
    files = files or [
        f for f in list_directory_files(source.root) if f.suffix.lower() in YAML_SUFFIXES
    ]
    files_by_directory = defaultdict(list)
    for file in files:
        # A model's YAML file has `nc` too.
        yaml_keys = set(_YAML_KEY.findall(read_leading_bytes(file)))
        if b"names" in yaml_keys or (b"nc" in yaml_keys and b"backbone" not in yaml_keys):
            files_by_directory[file.parent].append(file)
    selected_files = []
    for directory, directory_files in files_by_directory.items():
        if files_by_directory.keys().isdisjoint(directory.parents):
            directory_files = [
                file for file in directory_files if file.stem == "data"
            ] or directory_files
            if len(set(map(read_leading_bytes, directory_files))) > 1:
                paths_text = format_items([*map(source.format_path, directory_files)])
                cause = f"has several YAML files ({paths_text})"
                raise FoveateError(source.path, cause, "Pass the path of one YAML file")
            selected_files.append(directory_files[0])
    return selected_files


def _read_manifest(source: LabelSource, file: Path) -> Manifest:
    config = _parse_yaml_file(source, file)
    names = config.names or [""] * (config.nc or 0)
    indexed_names = names.items() if isinstance(names, dict) else enumerate(names)
    names_by_index = {
        index: normalize_class_name(name) or str(index) for index, name in indexed_names
    }
    values = {"train": config.train, "val": config.val or config.valid or config.validation}
    # Ultralytics requires val, so a data set without a validation split sets val to train.
    if repeats_train := bool(config.train) and values["val"] == config.train:
        del values["val"]
    entries_by_split = {
        split: [value] if isinstance(value, str) else value
        for split, value in (values | {"test": config.test}).items()
        if value
    }
    all_entries = [entry for values in entries_by_split.values() for entry in values]
    roots = _list_root_candidates(file.parent, config.path.replace("\\", "/"))
    root = next((r for r in roots if any(_resolve_entry(r, e) for e in all_entries)), file.parent)
    paths_by_entry = {entry: _resolve_entry(root, entry) for entry in all_entries}
    paths_by_split = {
        split: paths
        for split, values in entries_by_split.items()
        if (paths := [path for entry in values if (path := paths_by_entry[entry])])
    }
    unresolved_splits = [split for split in entries_by_split if split not in paths_by_split]
    remedy = "Directory names are used instead"
    diagnostics = format_diagnostic(
        f"Splits whose paths in {file.name} do not exist", unresolved_splits, remedy
    )
    missing_entries = [
        entry
        for split in paths_by_split
        for entry in entries_by_split[split]
        if not paths_by_entry[entry]
    ]
    diagnostics += format_diagnostic(f"Entries of {file.name} that do not exist", missing_entries)
    if repeats_train:
        diagnostics.append(f"val in {file.name} repeats train, so there is no validation split.")
    if config.path and paths_by_split and root != roots[0]:
        diagnostics.append(f"path={config.path!r} in {file.name} was resolved to {root}.")
    has_keypoints = None if config.kpt_shape is None else bool(config.kpt_shape)
    class_list = ClassList(file, names_by_index, has_keypoints)
    return Manifest(file, root, class_list, paths_by_split, unresolved_splits, diagnostics)


def _parse_yaml_file(source: LabelSource, file: Path) -> _DataYaml:
    remedy = "Write valid YAML, with the classes listed under 'names' or counted by 'nc'"
    try:
        config = _DataYaml.model_validate(parse_yaml(file, source.read_text(file)))
    except (MalformedDocumentError, ValidationError) as error:
        detail = str(error)
        if isinstance(error, ValidationError):
            field_error = error.errors()[0]
            detail = f"{next(iter(field_error['loc']), 'the file')}: {field_error['msg']}"
        raise FoveateError(file, f"is not a YOLO data.yaml ({detail})", remedy) from error
    if not config.names and not config.nc:
        raise FoveateError(file, "is not a YOLO data.yaml (no 'names' and no 'nc')", remedy)
    if config.names and config.nc not in (None, len(config.names)):
        names_text = format_items([*config.names])
        cause = f"has nc={config.nc}, but {len(config.names)} names ({names_text})"
        raise FoveateError(file, cause, "Correct the names, or remove 'nc'")
    return config


def _list_root_candidates(directory: Path, path: str) -> list[Path]:
    """Return the directories that the `path` key of data.yaml may refer to, by precedence.

    Ultralytics resolves a relative `path` against a datasets directory near the project.
    """
    base_directories = [
        directory,
        directory / "datasets",
        directory.parent,
        directory.parent / "datasets",
    ]
    roots = [Path(os.path.normpath(base / path)) for base in base_directories] if path else []
    if path.strip("./") == "":
        roots = roots[:1]
    # A path from another machine may end with the name of a local directory.
    return [*roots, directory / Path(path).name, directory]


def _resolve_entry(root: Path, entry: str) -> Path | None:
    """Return the existing path of the split `entry`, or None.

    A path from another machine is matched by its trailing components, if they name a split.
    """
    entry = entry.strip().replace("\\", "/")
    suffixes = [*filter(search_split_name, iterate_path_suffixes(entry))]
    # Roboflow writes ../train/images for a directory that is beside the file.
    candidate_paths = [entry, entry.removeprefix("../")][
        :: -1 if _ROBOFLOW_ENTRY.match(entry) else 1
    ]
    if entry.startswith(("/", "..")) or ":" in entry:
        candidate_paths += suffixes
    return _find_existing_path(root / candidate for candidate in candidate_paths) if entry else None


def list_entry_images(source: LabelSource, manifest: Manifest, entry: Path) -> Iterator[Path]:
    """Yield the image paths of a split `entry`. Paths from an image list may not exist."""
    if entry.is_dir():
        yield from source.list_images(entry)
    elif is_image_file(entry):
        yield entry
    else:
        for line in source.read_lines(entry):
            name = line.strip("\"'").replace("\\", "/")
            suffixes = iterate_path_suffixes(name)
            path = _find_existing_path(
                base / suffix for suffix in suffixes for base in (entry.parent, manifest.root)
            )
            if path and is_image_file(path):
                yield path
            else:
                yield from source.find_matching_images(name, entry) or [entry.parent / name]


def _find_existing_path(paths: Iterator[Path]) -> Path | None:
    # Path.exists raises for a name that is too long.
    return next((Path(os.path.normpath(path)) for path in filter(os.path.exists, paths)), None)
