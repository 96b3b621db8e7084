"""Selecting one version where several directories hold label files for the same images."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.source import LABEL_DIRECTORY_NAMES, LabelSource
from foveate.data.labels.text import read_bytes
from foveate.errors import FoveateError


def select_label_version(
    source: LabelSource, image_by_label_file: Mapping[Path, Path]
) -> tuple[list[Path], list[str]]:
    """Return the label files of `image_by_label_file` to read, and diagnostics.

    labels/ and annotations/ take precedence, then the image's own directory, then the rest.
    A directory is excluded entirely if another takes precedence for any of its images.
    """
    files_by_image = defaultdict(list)
    for file, image_path in image_by_label_file.items():
        files_by_image[image_path].append(file)
    excluded_directories: set[Path] = set()
    for image_path, files in files_by_image.items():
        if len(files) == 1:
            continue
        ranks = {file: _rank_label_file(source, file, image_path) for file in files}
        best_file, *other_files = sorted(files, key=ranks.__getitem__)
        for other_file in other_files:
            if other_file.parent == best_file.parent:
                continue
            if ranks[other_file] > ranks[best_file]:
                excluded_directories.add(other_file.parent)
            elif read_bytes(other_file) != read_bytes(best_file):
                paths_text = f"{source.format_path(best_file)} and {source.format_path(other_file)}"
                cause = f"has two label files for {image_path.name} ({paths_text})"
                remedy = (
                    "Specify the label directory to read, and the image directory with --images"
                )
                raise FoveateError(source.path, cause, remedy)
    selected_files = [
        file for file in image_by_label_file if file.parent not in excluded_directories
    ]
    unused_files = [file for file in image_by_label_file if file.parent in excluded_directories]
    heading = "Label files not read, as another directory labels the same images"
    diagnostics = format_diagnostic(heading, unused_files, limit=3, format_item=source.format_path)
    return selected_files, diagnostics


def _rank_label_file(source: LabelSource, file: Path, image_path: Path) -> tuple[int, int]:
    directories = file.parent.parts[len(source.root.parts) :]
    if any(name.lower() in LABEL_DIRECTORY_NAMES for name in directories):
        return 0, len(directories)
    return (1 if file.parent == image_path.parent else 2), 0
