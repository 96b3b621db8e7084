"""Matching the renamed uploads in a Label Studio export to the user's original images."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from foveate.data.dataset import UNIT_SIZE, Dataset, Sample
from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.path_index import normalize_path
from foveate.data.labels.source import LabelSource
from foveate.data.readers.boxes import read_image_size_or_unit_size, scale_boxes

_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}(-|__)")


def resolve_upload_names(source: LabelSource, dataset: Dataset) -> Dataset:
    original_by_upload, diagnostics = match_uploads(source, dataset.paths)
    if not original_by_upload:
        return dataset
    samples = (
        _set_path(s, original_by_upload[s.path]) if s.path in original_by_upload else s
        for s in dataset.samples
    )
    return replace(
        dataset, samples=tuple(samples), diagnostics=(*dataset.diagnostics, *diagnostics)
    )


def strip_upload_prefix(file_name: str) -> str:
    return _UPLOAD_PREFIX_PATTERN.sub("", file_name)


def match_uploads(
    source: LabelSource, paths: Collection[Path]
) -> tuple[dict[Path, Path], list[str]]:
    """Map a missing 0a1b2c3d-a.jpg to an a.jpg outside `paths`, if the match is one-to-one."""
    uploads_by_name = defaultdict(set)
    for path in paths:
        # Path.is_file raises for a name that is too long.
        if _UPLOAD_PREFIX_PATTERN.match(path.name) and not os.path.isfile(path):  # noqa: PTH113
            uploads_by_name[_sanitize_name(strip_upload_prefix(path.name))].add(path)
    if not uploads_by_name:
        return {}, []
    labeled_paths, originals_by_name = set(paths), defaultdict(list)
    for path in source.list_images(source.image_directory or source.root):
        if path not in labeled_paths:
            originals_by_name[_sanitize_name(path.name)].append(path)
            originals_by_name[_sanitize_name(path.stem)].append(path)
    original_by_upload = {
        upload_paths.pop(): originals_by_name[name][0]
        for name, upload_paths in uploads_by_name.items()
        if len(upload_paths) == len(originals_by_name[name]) == 1
    }
    heading = "Images matched without the upload prefix in their labels"
    original_paths = list(original_by_upload.values())
    diagnostics = format_diagnostic(heading, original_paths, "", 3, source.format_path)
    return original_by_upload, diagnostics


def _sanitize_name(name: str) -> str:
    """Normalize `name` as Label Studio does: underscores for spaces, and no other punctuation.

    Dots and hyphens are preserved.
    """
    return re.sub(r"[^-\w.]", "", normalize_path(name).replace(" ", "_"))


def _set_path(sample: Sample, path: Path) -> Sample:
    if sample.size != UNIT_SIZE or sample.boxes is None:
        return replace(sample, path=path)
    size = read_image_size_or_unit_size(path)
    return replace(sample, path=path, size=size, boxes=tuple(scale_boxes(sample.boxes, *size)))
