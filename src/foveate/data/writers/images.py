"""Image references in written labels: relative paths, or the file names of image copies."""

import os
import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import count
from pathlib import Path

from foveate.console import track_progress
from foveate.data.file_search import is_image_file
from foveate.data.names import decode_file_name
from foveate.data.writers.data_loss import DataLoss, DataLossCounts
from foveate.errors import FoveateError

# Characters that a file system or XML reserves, that hide a file, or that list parsers strip.
_UNSAFE_CHARACTER = re.compile(
    r'[\x00-\x1f\x7f-\x9f<>:"/\\|?*\ufffe\uffff]|[^\S ]|^[. ]|^~(?=\$)| $'
)
_MAX_STEM_BYTES = 230  # File systems allow 255, including a counter and a suffix.


def get_relative_paths(paths: Sequence[Path], directory: Path) -> list[str]:
    """Return `paths` as POSIX strings relative to `directory`, which must be a resolved path."""

    @cache
    def get_directory_prefix(parent: str) -> str:
        prefix_path = Path(parent).resolve()
        if prefix_path.drive == directory.drive:
            prefix_path = Path(os.path.relpath(prefix_path, directory))
        return f"{prefix_path.as_posix()}/".removeprefix("./")

    relative_paths = []
    for path in paths:
        parent, name = os.path.split(path)
        try:
            text = os.fsencode(get_directory_prefix(parent) + name).decode()
        except UnicodeDecodeError as error:
            raise FoveateError(path, "has a path that is not UTF-8", "Rename the file") from error
        # Readers strip spaces, and a spreadsheet evaluates a cell that starts like a formula.
        relative_paths.append(text if text[0].isalnum() or text[0] in "./_" else f"./{text}")
    return relative_paths


def sanitize_stem(stem: str, allow_spaces: bool = True) -> str:
    stem = decode_file_name(stem).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    stem = _UNSAFE_CHARACTER.sub("_", stem if allow_spaces else stem.replace(" ", "_"))
    # The stem of a.jpg.png would also be the name of a.jpg.
    return "_".join(stem.rsplit(".", 1)) if is_image_file(Path(stem)) else stem


def assign_file_names(
    paths: Sequence[Path], losses: DataLossCounts, allow_spaces: bool = True
) -> list[str]:
    """Return a file name for each image's copy, with stems unique on any file system.

    Stems that collide are prefixed with their directory's name, and then numbered.
    """
    stems = [sanitize_stem(path.stem, allow_spaces) for path in paths]
    stem_counts = Counter(map(normalize_file_name, stems))
    used_stems = {stem for stem, stem_count in stem_counts.items() if stem_count == 1}
    get_suffix_counter = cache(lambda stem: count(2))
    file_names = []
    for path, stem in zip(paths, stems, strict=True):
        if stem_counts[normalize_file_name(stem)] > 1:
            stem = base_stem = sanitize_stem(f"{path.parent.name}_{stem}", allow_spaces)
            while normalize_file_name(stem) in used_stems:
                stem = f"{base_stem}_{next(get_suffix_counter(normalize_file_name(base_stem)))}"
            used_stems.add(normalize_file_name(stem))
        suffix = ".jpg" if path.suffix.lower() in (".jpe", ".jfif") else path.suffix
        file_names.append(stem + suffix)
        losses[DataLoss.RENAMED_IMAGES] += file_names[-1] != decode_file_name(path.name)
    return file_names


def copy_image_files(paths: Sequence[Path], destinations: Sequence[Path]) -> None:
    """Copy `paths` to `destinations`.

    Links are not used, since Ultralytics would overwrite a corrupt source JPEG through its link.
    """
    for directory in {destination.parent for destination in destinations}:
        directory.mkdir(parents=True, exist_ok=True)
    with track_progress("Copying images", len(paths)) as advance:
        for path, destination in zip(paths, destinations, strict=True):
            shutil.copyfile(path, destination)
            advance(1)


def normalize_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
