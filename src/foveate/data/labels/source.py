"""The user's label file or directory, and the resolution of image names in label files."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from foveate.console import format_items
from foveate.data.file_search import find_files, is_image_file
from foveate.data.labels.options import ReadOptions
from foveate.data.labels.path_index import ImagePathIndex
from foveate.data.labels.text import EncodingGuess, decode_text_file
from foveate.data.split_names import normalize_split_name, parse_split_directory, search_split_name
from foveate.errors import FoveateError

LABEL_DIRECTORY_NAMES = ("labels", "annotations")
IMAGE_DIRECTORY_NAMES = ("images", "Images", "JPEGImages")

Contents = TypeVar("Contents")


class LabelSource:
    """The label file or directory that a reader reads, with cached directory listings.

    Attributes:
        path: The absolute path of the file or directory that the user specified.
        root: The root directory of the data set. Images are searched only under it.
        image_directory: The directory given with `--images`, which replaces `root` in searches.
        encoding_guesses: For each encoding that was guessed, the first file and the guess.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.is_directory = path.is_dir()
        self.directory = (path if self.is_directory else path.parent).resolve()
        self.path = self.directory if self.is_directory else self.directory / path.name
        self.root = self.directory.parent if _is_label_directory(self.directory) else self.directory
        self.options = options
        self.image_directory = options.images.resolve() if options.images else None
        self.list_files = cache(find_files)
        self.list_images = cache(lambda parent: [*filter(is_image_file, self.list_files(parent))])
        self._get_directory_index = cache(
            lambda directory: ImagePathIndex(directory, self.list_images(directory))
        )
        self._get_image_directory = cache(self._find_image_directory)
        self._get_label_file_index = cache(
            lambda file: self._get_directory_index(self._get_image_directory(file.parent))
        )
        self._read_cache: dict[tuple[object, Path], Any] = {}
        self.encoding_guesses: dict[str, tuple[Path, EncodingGuess]] = {}

    @cached_property
    def _images_by_path(self) -> dict[str, Path]:
        """The images by path string, which avoids a system call and a new Path for each name."""
        return {str(path): path for path in self.list_images(self.image_directory or self.root)}

    @cached_property
    def _images_by_stem(self) -> dict[tuple[Path, str], list[Path]]:
        images_by_stem: dict[tuple[Path, str], list[Path]] = {}
        for path in self.list_images(self.root):
            images_by_stem.setdefault((path.parent, path.stem), []).append(path)
        return images_by_stem

    @cached_property
    def _files(self) -> list[Path]:
        return self.list_files(self.path) if self.is_directory else [self.path]

    def find_files(self, *suffixes: str) -> list[Path]:
        """Return the files of this source whose lowercase name ends with one of `suffixes`."""
        return [file for file in self._files if file.name.lower().endswith(suffixes)]

    def read_text(self, file: Path) -> str:
        text, guess = decode_text_file(file)
        if guess:
            self.encoding_guesses.setdefault(guess.encoding, (file, guess))
        return text

    def read_lines(self, file: Path) -> list[str]:
        """Return the stripped, non-blank lines of `file`."""
        return [line.strip() for line in self.read_text(file).splitlines() if line.strip()]

    def read_cached(self, read: Callable[["LabelSource", Path], Contents], file: Path) -> Contents:
        """Return `read(self, file)`, cached because format detection may parse the whole file."""
        if (read, file) not in self._read_cache:
            self._read_cache[read, file] = read(self, file)
        return self._read_cache[read, file]

    def format_path(self, path: Path) -> str:
        """Return `path` for a message, relative to the image directory or the root if possible."""
        for directory in (self.image_directory, self.root):
            if directory and path.is_relative_to(directory):
                return path.relative_to(directory).as_posix()
        return str(path)

    def infer_splits_from_directory(self, file: Path) -> frozenset[str]:
        """Return the split that a directory between `self.directory` and `file` names, if any."""
        is_inside = file.parts[: len(self.directory.parts)] == self.directory.parts
        directories = file.parts[len(self.directory.parts) : -1] if is_inside else ()
        split = next(filter(None, map(parse_split_directory, directories)), None)
        return frozenset([split] if split else [])

    def infer_splits_from_name(self, file: Path) -> frozenset[str]:
        """Return the split of a multi-image label file. A file specified directly has none."""
        split = search_split_name(file.name) if self.is_directory else None
        return self.infer_splits_from_directory(file) or frozenset([split] if split else [])

    def require_one_file_per_split(self, files: Sequence[Path]) -> list[Path]:
        """Return `files`. Raise if there are several and they do not have distinct splits."""
        splits = [self.infer_splits_from_name(file) for file in files]
        if len(files) > 1 and not (all(splits) and len(set(splits)) == len(files)):
            cause = f"has several label files ({format_items([*map(self.format_path, files)])})"
            raise FoveateError(self.path, cause, "Specify one of them, not the directory")
        return list(files)

    def find_matching_images(self, name: str, label_file: Path) -> list[Path]:
        """Return the images that `name` could refer to in `label_file`."""
        exact_path = _join_path(self._get_path_prefix(label_file), name)
        return self._match_images(name, exact_path, label_file)

    def resolve_image(self, name: str, label_file: Path) -> Path:
        """Return the image that `name` refers to, or its expected path if it is missing."""
        exact_path = _join_path(self._get_path_prefix(label_file), name)
        return self._resolve_image(name, exact_path, label_file)

    def resolve_images(
        self, names_by_file: Mapping[Path, Iterable[str]]
    ) -> dict[Path, dict[str, Path]]:
        """Apply `resolve_image` to the names of each label file. Exact matches take precedence.

        If both a.jpg and site/a.jpg are labeled and only a.jpg exists, site/a.jpg is missing.
        """
        matches: dict[Path, dict[str, Path]] = {}
        exact_paths: set[str] = set()
        inexact_matches = []
        for file, file_names in names_by_file.items():
            directory, paths = self._get_path_prefix(file), matches.setdefault(file, {})
            for name in dict.fromkeys(file_names):
                exact_paths.add(exact_path := _join_path(directory, name))
                existing_path = self._images_by_path.get(exact_path)
                paths[name] = existing_path or self._resolve_image(name, exact_path, file)
                if ("/" in name or "\\" in name) and str(paths[name]) != exact_path:
                    inexact_matches.append((paths, name, exact_path))
        for paths, name, exact_path in inexact_matches:
            if str(paths[name]) in exact_paths:
                paths[name] = Path(exact_path)
        return matches

    def find_sidecar_images(self, label_file: Path) -> list[Path]:
        """Return the images that a per-image label file can describe, by its name.

        x.png.txt describes x.png.jpg if that exists, and x.png otherwise.
        """
        stem = label_file.stem
        key = label_file.parent, stem
        siblings = None if self.image_directory else self._images_by_stem.get(key)
        matches = siblings or self._get_label_file_index(label_file).find_by_stem(stem)
        if len(matches) > 1:
            exact_matches = [path for path in matches if path.stem == stem]
            matches = self._select_best_matches(exact_matches or matches, label_file)
        return matches or self.find_matching_images(stem, label_file)

    def resolve_sidecar_image(self, label_file: Path, declared_name: str) -> Path:
        """Return the image of a per-image `label_file` that contains `declared_name`."""
        stem_matches = self.find_sidecar_images(label_file)
        if "/" in declared_name or "\\" in declared_name:
            declared_path = Path(_join_path(self._get_path_prefix(label_file), declared_name))
            if _prefers_declared_path(declared_path, stem_matches, label_file):
                return declared_path
        # The declared name is stale if the image and its label file were renamed.
        if len(stem_matches) == 1:
            return stem_matches[0]
        name = label_file.stem if stem_matches else declared_name
        if len(self.find_matching_images(name, label_file)) > 1 and name != declared_name:
            name += Path(declared_name).suffix
        return self.resolve_image(name or label_file.stem, label_file)

    def _get_path_prefix(self, label_file: Path) -> str:
        """Return the prefix of relative names, as a string because a Path per row is slow."""
        return os.path.join(self.image_directory or os.path.dirname(label_file), "")  # noqa: PTH118, PTH120

    def _match_images(self, name: str, exact_path: str, label_file: Path) -> list[Path]:
        if existing_path := self._images_by_path.get(exact_path):
            return [existing_path]
        # Path.is_file raises for a name that is too long.
        if "." in name and os.path.isfile(exact_path) and is_image_file(Path(exact_path)):  # noqa: PTH113
            return [Path(exact_path)]
        matches = self._get_label_file_index(label_file).find_by_name(name)
        return self._select_best_matches(matches, label_file) if len(matches) > 1 else matches

    def _resolve_image(self, name: str, exact_path: str, label_file: Path) -> Path:
        matches = self._match_images(name, exact_path, label_file)
        if len(matches) > 1:
            raise FoveateError(
                label_file,
                f"{name!r} could be any of {format_items([*map(self.format_path, matches)])}",
                "Specify the image directory with --images, or write the full path",
            )
        return matches[0] if matches else Path(exact_path)

    def _find_image_directory(self, label_directory: Path) -> Path:
        """Return the directory parallel to `label_directory`, or the nearest one with images."""
        ancestors = [label_directory, *label_directory.parents]
        for directory in ancestors:
            is_standard = directory.name.lower() in LABEL_DIRECTORY_NAMES
            if is_standard and (
                parallel_directory := self._find_parallel_directory(label_directory, directory)
            ):
                return parallel_directory
            if directory == self.root:
                break
        if self.image_directory:
            return self.image_directory
        # labels_old/day/ corresponds to images/day/, although its parent has no standard name.
        for directory in ancestors[1 : max(len(label_directory.parts) - len(self.root.parts), 0)]:
            has_images = bool(self.list_images(directory))
            if not has_images and (
                parallel_directory := self._find_parallel_directory(label_directory, directory)
            ):
                return parallel_directory
        ancestors_in_root = (path for path in ancestors if path.is_relative_to(self.root))
        candidates = (p for p in ancestors_in_root if p.name.lower() not in LABEL_DIRECTORY_NAMES)
        return next(filter(self.list_images, candidates), self.root)

    def _find_parallel_directory(self, label_directory: Path, ancestor: Path) -> Path | None:
        """Return `label_directory` with `ancestor` replaced by an image directory, if it exists."""
        siblings = map(ancestor.with_name, IMAGE_DIRECTORY_NAMES)
        roots = [self.image_directory] if self.image_directory else siblings
        paths = (root / label_directory.relative_to(ancestor) for root in roots)
        return next(filter(Path.is_dir, paths), None)

    def _select_best_matches(self, image_paths: list[Path], label_file: Path) -> list[Path]:
        """Prefer the images in the label file's split, then those in a directory like images/."""
        split = _find_innermost_split(label_file.parts[-3:])
        preferences: list[Callable[[Path], bool]] = [
            lambda path: split is not None and _find_innermost_split(path.parts[-3:-1]) == split,
            lambda path: path.parent.name in IMAGE_DIRECTORY_NAMES,
        ]
        for is_preferred in preferences:
            image_paths = list(filter(is_preferred, image_paths)) or image_paths
        return image_paths


def _prefers_declared_path(
    declared_path: Path, stem_matches: Sequence[Path], label_file: Path
) -> bool:
    """Return whether the path in a label file takes precedence over the matches of its stem."""
    has_adjacent_image = any(path.parent == label_file.parent for path in stem_matches)
    if has_adjacent_image or declared_path.stem != label_file.stem:
        return False
    # Even if pics/B/1.jpg is missing, labels/B/1.json does not describe pics/A/1.jpg.
    has_same_parent_name = label_file.parent.name == declared_path.parent.name
    has_match_in_sibling = any(
        path.parent.parent == declared_path.parent.parent for path in stem_matches
    )
    return os.path.isfile(declared_path) or (has_same_parent_name and has_match_in_sibling)  # noqa: PTH113


def _join_path(directory: str, name: str) -> str:
    """Join `name` to the prefix `directory`. Backslashes are tried as Windows separators."""
    path = os.path.normpath(name if os.path.isabs(name) else directory + name)  # noqa: PTH117
    if "\\" in name and not os.path.isfile(path):  # noqa: PTH113
        return _join_path(directory, name.replace("\\", "/"))
    return path


def _is_label_directory(directory: Path) -> bool:
    has_images = any((directory / name).is_dir() for name in IMAGE_DIRECTORY_NAMES)
    return directory.name.lower() in LABEL_DIRECTORY_NAMES and not has_images


def _find_innermost_split(parts: Sequence[str]) -> str | None:
    split = next(filter(None, map(search_split_name, reversed(parts))), None)
    return normalize_split_name(split) if split else None
