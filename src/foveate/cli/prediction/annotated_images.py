"""Naming and saving the annotated images and videos of `predict --draw`.

The comment in each JPEG or MP4 file records its source, so that a later run never reuses the file
name for another source.
"""

import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from foveate.cli.prediction.request import PredictRequest, hash_json
from foveate.console import logger
from foveate.data.file_search import OVERLAY_SUFFIX, is_video_file
from foveate.errors import FoveateError, get_first_line
from foveate.files import check_replaceable, check_writable, replace_atomically
from foveate.visualization.annotated_video import read_video_comment
from foveate.visualization.image_result import ImageResult

_VIDEO_SUFFIX = ".foveate.mp4"
_MAX_NAME_BYTES = 255
_PATH_PART_SEPARATOR = "--"


class _Provenance(NamedTuple):
    """The comment of an annotated image or video.

    Attributes:
        source: The path of the source image, relative to the output directory.
        run: The hash of the request's fingerprint, or "" without --out.
    """

    source: str
    run: str


class AnnotatedImageWriter:
    """Writes annotated images. The constructor checks that every output path may be written."""

    def __init__(self, request: PredictRequest, directory: Path) -> None:
        check_writable(directory, directory, "--draw")
        self.failure_count = 0
        self._directory = directory.resolve()
        self._run_hash = hash_json(request.fingerprint) if request.output_path else ""
        source_paths = {path: _resolve_parent(path) for path in request.image_paths}
        output_names = _assign_file_names([*dict.fromkeys(source_paths.values())], self._directory)
        self._output_paths = {
            path: directory / output_names[source] for path, source in source_paths.items()
        }
        self._replaceable_paths = {
            path for path in self._output_paths.values() if os.path.lexists(path)
        }
        existing_paths = sorted(self._replaceable_paths)
        if request.resume:
            existing_paths = [path for path in existing_paths if not self._is_from_this_run(path)]
        check_replaceable(existing_paths, request.overwrite, request.input_paths)

    def save(self, image_path: Path, result: ImageResult) -> None:
        with self.report_failure(image_path), self.stage_output(image_path) as (path, comment):
            result.draw().save(path, "JPEG", quality=92, comment=comment)

    @contextmanager
    def stage_output(self, input_path: Path) -> Iterator[tuple[Path, str]]:
        """Yield the temporary path and the comment of the annotated copy of `input_path`."""
        output_path = self._output_paths[input_path]
        source = _get_relative_path(_resolve_parent(input_path), self._directory)
        with replace_atomically(output_path) as temporary_path:
            yield temporary_path, json.dumps(_Provenance(source, self._run_hash)._asdict())
            check_replaceable([output_path], overwrite=output_path in self._replaceable_paths)
        self._replaceable_paths.add(output_path)

    @contextmanager
    def report_failure(self, input_path: Path) -> Iterator[None]:
        """Log an exception in the block as a warning, since the prediction is valid."""
        try:
            yield
        except Exception as error:
            self.failure_count += 1
            cause = error.cause if isinstance(error, FoveateError) else get_first_line(error)
            output_path = self._output_paths[input_path]
            logger.warning(f"{input_path} was not drawn to {output_path}: {cause}.")

    def _is_from_this_run(self, path: Path) -> bool:
        provenance = _read_provenance(path)
        return provenance is not None and provenance.run == self._run_hash


def _assign_file_names(sources: Sequence[Path], directory: Path) -> dict[Path, str]:
    """Map each of `sources` to its existing output file name, or its first unambiguous name."""
    existing_paths = {_normalize_name(path.name): path for path in directory.glob("*")}

    @cache
    def get_existing_source(name: str) -> Path | None:
        path = existing_paths.get(_normalize_name(name))
        provenance = path and _read_provenance(path)
        return Path(os.path.normpath(directory / provenance.source)) if provenance else None

    sources_by_stem = defaultdict[str, list[Path]](list)
    for source in sources:
        sources_by_stem[_normalize_name(source.stem)].append(source)
    names_by_source: dict[Path, str] = {}
    assigned_names: set[str] = set()
    for group in sources_by_stem.values():
        candidate_names = {source: _list_candidate_names(source) for source in group}
        existing_sources = {get_existing_source(name) for name in chain(*candidate_names.values())}
        sources_by_name = defaultdict[str, set[Path]](set)
        for source in {*group, *filter(None, existing_sources)}:
            for name in candidate_names.get(source) or _list_candidate_names(source):
                sources_by_name[_normalize_name(name)].add(source)
        for source, source_names in candidate_names.items():
            reused_names = [name for name in source_names if get_existing_source(name) == source]
            unambiguous_names = [
                name
                for name in source_names
                if len(sources_by_name[_normalize_name(name)]) == 1
                and _normalize_name(name) not in assigned_names
                and get_existing_source(name) is None
            ]
            names_by_source[source] = [*reused_names, *unambiguous_names, source_names[-1]][0]
            assigned_names.add(_normalize_name(names_by_source[source]))
    return names_by_source


def _list_candidate_names(source: Path) -> list[str]:
    """Return the stem, the name prefixed with 1..N parent directories, and a hashed name."""
    parts, suffix = source.parts[1:], _VIDEO_SUFFIX if is_video_file(source) else OVERLAY_SUFFIX
    qualified_names = (
        _PATH_PART_SEPARATOR.join(parts[-depth:]) for depth in range(2, len(parts) + 1)
    )
    names = [name.lstrip(".") + suffix for name in (source.stem, *qualified_names)]
    hash_suffix = f"{_PATH_PART_SEPARATOR}{hash_json(str(source))[:12]}{suffix}"
    encoded_name = os.fsencode(_PATH_PART_SEPARATOR.join(parts[-2:]).lstrip("."))
    truncated_name = encoded_name[len(hash_suffix) - _MAX_NAME_BYTES :].decode(errors="ignore")
    hashed_name = truncated_name + hash_suffix
    return [*(name for name in names if len(os.fsencode(name)) <= _MAX_NAME_BYTES), hashed_name]


def _normalize_name(name: str) -> str:
    """Return a key that is equal for names that refer to the same file on macOS or Windows."""
    return unicodedata.normalize("NFD", name).casefold()


def _resolve_parent(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _get_relative_path(source: Path, directory: Path) -> str:
    same_drive = source.drive == directory.drive
    return (source.relative_to(directory, walk_up=True) if same_drive else source).as_posix()


def _read_provenance(path: Path) -> _Provenance | None:
    with suppress(OSError, KeyError, TypeError, ValueError):
        fields = json.loads(_read_comment(path))
        return _Provenance(str(fields["source"]), str(fields["run"]))
    return None


def _read_comment(path: Path) -> str | bytes:
    if is_video_file(path):
        return read_video_comment(path)
    with Image.open(path) as image:
        return image.info["comment"]
