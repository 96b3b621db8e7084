"""Looking up an image by the partial or inexact path that a label file contains."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from foveate.data.names import decode_file_name


class ImagePathIndex:
    """The images under a directory, indexed with and without extension and parent directories.

    Lookup ignores case, Unicode composition and the direction of slashes.
    """

    def __init__(self, directory: Path, image_paths: Iterable[Path]) -> None:
        self._depth = len(directory.parts)
        self._paths_by_stem: dict[str, list[Path]] = defaultdict(list)
        self._paths_by_suffix: dict[str, list[Path]] = defaultdict(list)
        self._indexed_stems: set[str] = set()
        self._prefix_by_suffix: dict[str, str] = {}
        for path in image_paths:
            stem = _fold_name(path.name).rpartition(".")[0].rpartition("/")[2]
            self._paths_by_stem[stem].append(path)

    def find_by_stem(self, stem: str) -> list[Path]:
        return self._paths_by_stem.get(_fold_name(stem), [])

    def find_by_name(self, name: str) -> list[Path]:
        path_key = normalize_path(name)
        file_name = path_key.rpartition("/")[2]
        stems = [
            stem
            for stem in (file_name, file_name.rpartition(".")[0])
            if stem in self._paths_by_stem
        ]
        if not stems:
            return []
        if stems == [path_key]:
            return self._paths_by_stem[path_key]
        for stem in stems:
            self._index_suffixes(stem)
        return self._paths_by_suffix.get(path_key) or self._find_relocated_images(path_key)

    def _index_suffixes(self, stem: str) -> None:
        """Index all path suffixes of the images with `stem`, on the first lookup of `stem`."""
        if stem not in self._indexed_stems:
            self._indexed_stems.add(stem)
            for path in self._paths_by_stem[stem]:
                for suffix in iterate_path_suffixes(
                    _fold_name("/".join(path.parts[self._depth :]))
                ):
                    self._paths_by_suffix[suffix].append(path)
                    self._paths_by_suffix[suffix.rpartition(".")[0]].append(path)

    def _find_relocated_images(self, path_key: str) -> list[Path]:
        """Return the images whose relative path is a suffix of `path_key` (a moved root)."""
        for suffix in iterate_path_suffixes(path_key):
            depth = self._depth + suffix.count("/") + 1
            matches = [
                path for path in self._paths_by_suffix.get(suffix, ()) if len(path.parts) == depth
            ]
            if matches:
                # cats/1.jpg and dogs/1.jpg cannot both resolve to the only 1.jpg.
                prefix = path_key[: -len(suffix)]
                return (
                    matches if self._prefix_by_suffix.setdefault(suffix, prefix) == prefix else []
                )
        return []


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", decode_file_name(name)).casefold().replace("\\", "/")


def normalize_path(name: str) -> str:
    """Return a path without differences of case, Unicode form, slashes or "." components."""
    return "/".join([part for part in _fold_name(name).split("/") if part not in ("", ".")])


def iterate_path_suffixes(path_key: str) -> Iterator[str]:
    """Yield the suffixes of `path_key`, longest first: a/b/c gives a/b/c, b/c and c."""
    while path_key:
        yield path_key
        path_key = path_key.partition("/")[2]
