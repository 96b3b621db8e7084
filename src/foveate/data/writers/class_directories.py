"""Pre-labels as a directory for each class, with copies of its images or links to them."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, count
from pathlib import Path

from foveate.data.prelabel import Prelabel
from foveate.data.writers.data_loss import DataLoss, DataLossCounts
from foveate.data.writers.images import (
    assign_file_names,
    copy_image_files,
    normalize_file_name,
    sanitize_stem,
)

_UNLABELED_DIRECTORY = "_unlabeled"  # The reader does not take it for a class.
# Windows reserves device names, and strips a trailing dot.
_UNPORTABLE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)|.*\.$|$", re.IGNORECASE)


def write_directory(
    prelabels: Mapping[Path, Prelabel],
    classes: Sequence[str],
    directory: Path,
    losses: DataLossCounts,
    link: bool,
) -> None:
    directory_names = _assign_directory_names(classes)
    predicted_classes = {name for prelabel in prelabels.values() for name in prelabel.names}
    losses[DataLoss.RENAMED_CLASSES] += sum(directory_names[x] != x for x in predicted_classes)
    file_names = assign_file_names(list(prelabels), losses)
    paths_by_destination = {
        directory / name / file_name: path
        for (path, prelabel), file_name in zip(prelabels.items(), file_names, strict=True)
        for name in [directory_names[x] for x in prelabel.names] or [_UNLABELED_DIRECTORY]
    }
    if not link:
        copy_image_files(list(paths_by_destination.values()), list(paths_by_destination))
        return
    for destination, path in paths_by_destination.items():
        destination.parent.mkdir(exist_ok=True)
        destination.symlink_to(path.resolve())


def _assign_directory_names(classes: Sequence[str]) -> dict[str, str]:
    """Return a directory name for each class, unique on any file system."""
    used_names, directory_names = {_UNLABELED_DIRECTORY}, {}
    # A class whose name needs no change keeps it.
    for name in sorted(classes, key=lambda name: _sanitize_name(name) != name):
        base_name = _sanitize_name(name)
        candidates = chain([base_name], (f"{base_name}_{number}" for number in count(2)))
        directory_name = next(x for x in candidates if normalize_file_name(x) not in used_names)
        used_names.add(normalize_file_name(directory_name))
        directory_names[name] = directory_name
    return directory_names


def _sanitize_name(name: str) -> str:
    name = sanitize_stem(name)
    match = _UNPORTABLE_NAME.match(name)
    return f"{match[0]}_{name[match.end() :]}" if match else name
