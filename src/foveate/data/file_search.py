"""Listing the files and images under a directory."""

import os
import re
from pathlib import Path

from foveate.console import format_items, logger

OVERLAY_SUFFIX = ".foveate.jpg"
"""The suffix of the overlay images that Foveate writes, which searches exclude."""

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".avif", ".bmp", ".gif"}
    | {".jpe", ".jp2", ".pgm", ".ppm"}
    | {".heic", ".heif", ".hif"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv", ".mxf"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
)
_SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
# Excel keeps ~$labels.xlsx beside a workbook that is open.
_HIDDEN_PREFIXES = (".", "~$")
# Ultralytics and YOLOv5 write plots and predicted labels here.
_TRAINING_RUN_PATTERN = re.compile(
    r"(.*/)?runs/(detect|segment|pose|obb|classify|(.+/)?(exp|predict|track)\d*)"
)


def is_image_file(path: Path) -> bool:
    name = path.name  # Path.suffix takes several times as long.
    dot_index = name.rfind(".")
    return dot_index > 0 and name[dot_index:].lower() in IMAGE_SUFFIXES


def is_video_file(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_images(directory: Path) -> list[Path]:
    """Return the image files under `directory`, recursively and sorted."""
    return [path for path in find_files(directory) if is_image_file(path)]


def find_input_images(directory: Path) -> list[Path]:
    """Return the images to predict on. Videos, such as those of Live Photos, are only reported."""
    files = find_files(directory)
    if video_names := [path.name for path in files if is_video_file(path)]:
        names_text = format_items(video_names, 3)
        logger.info(f"Skipping the videos in {directory}, unless passed by name: {names_text}.")
    return [path for path in files if is_image_file(path)]


def find_files(directory: Path) -> list[Path]:
    """Return the visible files under `directory`, recursively and sorted. Follows symlinks."""
    files: list[Path] = []
    depth = len(directory.parts)
    for parent_name, subdirectories, names in os.walk(directory, followlinks=True):
        parent = Path(parent_name)
        subdirectories[:] = [
            child
            for child in subdirectories
            if _is_visible(child) and not _is_symlink_cycle(parent / child)
            if not _TRAINING_RUN_PATTERN.fullmatch("/".join((parent / child).parts[depth:][-3:]))
        ]
        files += [parent / name for name in sorted(names) if _is_visible(name)]
    return sorted(files, key=lambda path: path.parts)


def list_directory_files(directory: Path) -> list[Path]:
    """Return the visible files directly in `directory`, sorted."""
    _, _, names = next(os.walk(directory), ("", [], []))
    return [directory / name for name in sorted(names) if _is_visible(name)]


def _is_visible(name: str) -> bool:
    is_hidden = name.startswith(_HIDDEN_PREFIXES) or name in _SYSTEM_DIRECTORIES
    return not (is_hidden or name.endswith(OVERLAY_SUFFIX))


def _is_symlink_cycle(directory: Path) -> bool:
    """Return whether `directory` is a symlink to a directory that the walk has passed through."""
    return directory.is_symlink() and any(
        parent.resolve().is_relative_to(directory.resolve()) for parent in directory.parents
    )
