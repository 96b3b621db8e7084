"""The options of `predict`, and the fingerprint that a resumed run must match."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveate.cli.prediction.journal import Journal, get_journal_path, open_journal
from foveate.data.file_search import find_files, is_video_file
from foveate.engine.model import Model
from foveate.files import hash_file

if TYPE_CHECKING:
    from foveate.data.prelabeling import PrelabelOutput


@dataclass(frozen=True)
class PredictRequest:
    """The arguments of `predict`. The fields from `threshold` to `overwrite` hold its flags.

    Attributes:
        image_paths: The images and videos.
        has_threshold_target: Whether --target-recall or --target-precision was passed.
        image_source: `--images`, a COCO file or an image directory.
        prelabel_output: `--format` and its flags, if it was passed.
        is_main_process: Whether this process writes the outputs.
    """

    model: Model
    model_directory: Path
    image_paths: Sequence[Path] = ()
    has_threshold_target: bool = False
    threshold: float | None = None
    tile: int | None = None
    frame_stride: int = 1
    candidates: Path | None = None
    boxes: Path | None = None
    image_source: Path | None = None
    as_json: bool = False
    output_path: Path | None = None
    prelabel_output: "PrelabelOutput | None" = None
    annotated_image_directory: Path | None = None
    resume: bool = False
    overwrite: bool = False
    is_main_process: bool = True

    @property
    def keeps_all_boxes(self) -> bool:
        """Whether COCO output ignores the fitted threshold, which would lower its AP."""
        return self.threshold is None and not self.has_threshold_target

    @property
    def output_suffix(self) -> str:
        """The suffix that selects the format of --out, or "" if --format does."""
        if self.output_path is None or self.prelabel_output:
            return ""
        return self.output_path.suffix.lower()

    @property
    def writes_coco_results(self) -> bool:
        return self.output_suffix == ".json"

    @property
    def writes_directory(self) -> bool:
        return self.prelabel_output is not None and self.prelabel_output.is_directory

    @property
    def journal_path(self) -> Path:
        assert self.output_path
        return get_journal_path(self.output_path, self.writes_directory)

    @cached_property
    def video_paths(self) -> list[Path]:
        return [path for path in self.image_paths if is_video_file(path)]

    @cached_property
    def input_paths(self) -> list[Path]:
        paths = self.candidates, self.boxes, self.image_source
        return [*self.image_paths, *self.model_directory.glob("model.json"), *filter(None, paths)]

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """The version, model hash and flags that determine the output, by name."""
        model_hash = self.model.compute_hash()
        return {
            "Foveate version": version("foveate"),
            "model, target or --max-glimpses": [model_hash, self.has_threshold_target],
            "--threshold": self.threshold,
            "--tile": self.tile,
            "--frame-stride": self.frame_stride,
            "--format": self.prelabel_output and self.prelabel_output.format,
            "--candidates": self._hash_input(self.candidates),
            "--boxes": self._hash_input(self.boxes),
            "--images": self._hash_input(self.image_source),
            "--draw": self.annotated_image_directory and str(self.annotated_image_directory),
        }

    def open_journal(self, input_keys: Iterable[list[Any]]) -> AbstractContextManager[Journal]:
        assert self.output_path
        return open_journal(
            self.output_path,
            self.fingerprint,
            self.input_paths,
            input_keys,
            is_directory=self.writes_directory,
            resume=self.resume,
            overwrite=self.overwrite,
        )

    def _hash_input(self, path: Path | None) -> str | None:
        """Hash a file's content, or the names, sizes and mtimes of a directory's files."""
        if path is None or not path.is_dir():
            return hash_file(path) if path else None
        output_paths = [self.output_path, self.journal_path] if self.output_path else []
        output_names = {output.name for output in output_paths}
        file_stats = [
            [file.relative_to(path).as_posix(), status.st_size, status.st_mtime_ns]
            for file in find_files(path)
            if file.name not in output_names and file.exists()
            for status in [file.stat()]
        ]
        return hash_json(file_stats)


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
