"""Pairing the images of a YOLO data set with their label files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from foveate.data.diagnostics import format_diagnostic
from foveate.data.file_search import list_directory_files
from foveate.data.labels.path_index import normalize_path
from foveate.data.labels.source import LabelSource
from foveate.data.labels.text import read_leading_bytes
from foveate.data.labels.versions import select_label_version
from foveate.data.readers.yolo_layout import (
    ClassList,
    Manifest,
    YoloLayout,
    is_class_names_file,
    list_entry_images,
    starts_with_box_row,
)
from foveate.data.split_names import normalize_split_name

# Also matches other delimiters and a leading class name. Used only for files with an image's stem.
_NUMERIC_ROW = re.compile(rb"[^\s,;]([ \t,;]+[-+]?[.\d][-+.\deE]*+){4}[ \t,;]*(?![^\d\r\n#-])")


@dataclass(frozen=True, slots=True)
class ImageLabelPair:
    """An image and its label file. `label_file` is None for a background image."""

    image_path: Path
    label_file: Path | None
    class_list: ClassList
    splits: frozenset[str]


def select_label_files(source: LabelSource, text_files: Sequence[Path]) -> list[Path]:
    """Return the files with YOLO rows, and the empty or corrupt label files among them."""
    files_with_rows = {
        file
        for file in text_files
        if starts_with_box_row(file)
        or (
            _NUMERIC_ROW.search(read_leading_bytes(file)[:512]) and source.find_sidecar_images(file)
        )
    }
    directories = {file.parent for file in files_with_rows}
    return [
        file
        for file in text_files
        if file in files_with_rows
        or (directories and source.find_sidecar_images(file) and not is_class_names_file(file))
        or (file.parent in directories and not read_leading_bytes(file).strip())
    ]


def find_manifest_label_files(source: LabelSource) -> list[Path]:
    """Return the label files under each data.yaml's root, and those of splits outside it."""
    directories = set()
    for manifest in YoloLayout(source).manifests:
        directories.add(manifest.root)
        for entry in (entry for entries in manifest.paths_by_split.values() for entry in entries):
            parents = {path.parent for path in list_entry_images(source, manifest, entry)}
            parents |= set(map(_derive_label_directory, parents))
            directories |= {path for path in parents if not path.is_relative_to(manifest.root)}
    files = {file for directory in directories for file in source.list_files(directory)}
    return select_label_files(source, sorted(f for f in files if f.suffix.lower() == ".txt"))


def pair_files_by_stem(
    source: LabelSource, layout: YoloLayout, files: Sequence[Path]
) -> tuple[list[ImageLabelPair], list[str]]:
    """Pair each label file with the image that has its stem."""
    image_paths = {file: source.resolve_sidecar_image(file, "") for file in files}
    files, diagnostics = select_label_version(source, image_paths)
    pairs = []
    for file in files:
        splits = source.infer_splits_from_directory(file)
        splits = splits or source.infer_splits_from_directory(image_paths[file])
        pairs.append(
            ImageLabelPair(image_paths[file], file, layout.get_class_list(file.parent), splits)
        )
    return pairs, diagnostics


def pair_files_by_manifest(
    source: LabelSource, layout: YoloLayout, files: Sequence[Path]
) -> tuple[list[ImageLabelPair], list[str]]:
    """Pair the images that each data.yaml lists with their label files, as Ultralytics does.

    The result is empty if no such pair exists. `files` outside the listed splits are read only if
    they belong to a split for which data.yaml has no existing path.
    """
    pairs = [pair for m in layout.manifests for pair in _pair_split_files(source, layout, m, files)]
    if not pairs:
        return [], []
    used_files = {pair.label_file for pair in pairs}
    used_images = {pair.image_path for pair in pairs}
    directory_splits = {pair.label_file.parent: pair.splits for pair in pairs if pair.label_file}
    declared_splits = {split for pair in pairs for split in pair.splits}
    unresolved_splits = {
        split for manifest in layout.manifests for split in manifest.unresolved_splits
    }

    def is_in_unresolved_split(file: Path) -> bool:
        file_splits = set(map(normalize_split_name, source.infer_splits_from_directory(file)))
        undeclared_splits = file_splits - declared_splits
        return bool(
            undeclared_splits if source.is_directory else undeclared_splits & unresolved_splits
        )

    other_files = [file for file in files if file not in used_files]
    extra_pairs, diagnostics = pair_files_by_stem(
        source, layout, [*filter(is_in_unresolved_split, other_files)]
    )
    pairs += [pair for pair in extra_pairs if pair.image_path not in used_images]
    for file in other_files:
        if file.parent in directory_splits and not source.find_sidecar_images(file):
            class_list, splits = layout.get_class_list(file.parent), directory_splits[file.parent]
            pairs.append(ImageLabelPair(file.with_suffix(""), file, class_list, splits))
    unused_files = sorted(set(other_files) - {pair.label_file for pair in pairs})
    heading = "Label files not read, as they belong to no split of the YAML file"
    diagnostics += format_diagnostic(heading, unused_files, limit=3, format_item=source.format_path)
    background_paths = sorted({pair.image_path for pair in pairs if not pair.label_file})
    heading = "Images without a label file, read as background as in Ultralytics"
    return pairs, diagnostics + format_diagnostic(
        heading, background_paths, limit=3, format_item=source.format_path
    )


def _pair_split_files(
    source: LabelSource, layout: YoloLayout, manifest: Manifest, files: Sequence[Path]
) -> list[ImageLabelPair]:
    @cache
    def map_files_by_name(directory: Path) -> dict[str, Path]:
        directory_files = list_directory_files(directory)
        return {normalize_path(f.name): f for f in directory_files} | {
            f.name: f for f in directory_files
        }

    def find_file(directory: Path, name: str) -> Path | None:
        files_by_name = map_files_by_name(directory)
        return files_by_name.get(name) or files_by_name.get(normalize_path(name))

    @cache
    def map_label_files_by_image() -> dict[Path, Path]:
        """Map images to label files by stem, for layouts other than images/ and labels/."""
        matches = {file: source.find_sidecar_images(file) for file in files}
        image_paths = {file: paths[0] for file, paths in matches.items() if len(paths) == 1}
        return {image_paths[file]: file for file in select_label_version(source, image_paths)[0]}

    @cache
    def get_label_directory(image_directory: Path) -> Path:
        label_directory = _derive_label_directory(image_directory)
        return label_directory if label_directory.is_dir() else image_directory

    @cache
    def get_class_list(directory: Path) -> ClassList:
        return layout.get_manifest_class_list(manifest, directory)

    def find_label_file(image_path: Path) -> Path | None:
        directory = get_label_directory(image_path.parent)
        file = find_file(directory, f"{image_path.stem}.txt")
        return file if file and not is_class_names_file(file) else None

    def has_other_labels(image_path: Path) -> bool:
        directories = image_path.parent, get_label_directory(image_path.parent)
        names = [image_path.stem + suffix for suffix in (".xml", ".json")]
        return any(find_file(directory, name) for directory in directories for name in names)

    label_files: dict[Path, Path | None] = {}
    splits_by_image = defaultdict(set)
    for split, entries in manifest.paths_by_split.items():
        paths = [path for entry in entries for path in list_entry_images(source, manifest, entry)]
        paths = [
            path
            for path in paths
            if not source.image_directory or path.is_relative_to(source.image_directory)
        ]
        labels_by_image = {path: find_label_file(path) for path in paths}
        directories = {file.parent for file in labels_by_image.values() if file}
        for path in [path for path, file in labels_by_image.items() if not file]:
            fallback_file = map_label_files_by_image().get(path)
            if fallback_file and (
                not directories
                or fallback_file.parent in directories
                or fallback_file.parent == path.parent
            ):
                labels_by_image[path] = fallback_file
        # A split without any label file is unlabeled, not a set of backgrounds.
        if any(labels_by_image.values()):
            for path, file in labels_by_image.items():
                if file or not has_other_labels(path):
                    label_files[path] = file
                    splits_by_image[path].add(split)
    return [
        ImageLabelPair(
            path, file, get_class_list((file or path).parent), frozenset(splits_by_image[path])
        )
        for path, file in label_files.items()
    ]


def _derive_label_directory(image_directory: Path) -> Path:
    """Replace the last component named images with labels."""
    parts = list(image_directory.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)
