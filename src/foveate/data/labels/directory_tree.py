"""Distinguishing class directories from structural ones: splits, archives, images/ and masks/."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from foveate.data.image import ImageLoader
from foveate.data.names import decode_file_name, normalize_class_name
from foveate.data.split_names import (
    TEST,
    VALIDATION,
    infer_split_from_path_component,
    normalize_split_name,
    parse_split_directory,
)
from foveate.errors import UnreadableImageError

_IMAGE_WORD = r"(?:jpeg|jpg|png|rgb|raw|all|original)?[\W_]*(?:images?|imgs?)"
_NUMBER_SUFFIX = r"[\W_]*\d*\)?"
# A directory with such a name is never a class.
_IMAGE_DIRECTORY_PATTERN = re.compile(
    rf"{_IMAGE_WORD}{_NUMBER_SUFFIX}|.*{_IMAGE_WORD}[\W_]*part{_NUMBER_SUFFIX}"
)
_UNLABELED_DIRECTORY_PATTERN = re.compile(r"_*(unlabell?ed|unsorted|unannotated)(?:[\W_]*images)?")
# A directory with such a name is not a class if it has subdirectories or no siblings.
_CONTAINER_DIRECTORY_PATTERN = re.compile(
    rf"(data|dataset|archive|batch|photos|pictures){_NUMBER_SUFFIX}"
    r"|(site|location|station|cam|camera|session|day|run|fold|set|split)([\W_]*\d+|[\W_][a-z])"
    r"|(19|20)\d\d[-_.]\d\d([-_.]\d\d)?"
)
_MASK_WORD_PATTERN = re.compile(
    r"(^|[\W_])(masks?|labels?|annotations?|gt|ground[\W_]?truths?|seg(mentation\w*)?|trimaps?)"
    r"($|[\W_])"
)
_MAX_MASK_COLORS = 256
_MASK_FILE_PATTERN = re.compile(r"(.+?)[_-](mask|gt|seg|segmentation)([_-]\d+)?", re.IGNORECASE)


class DirectoryLabel(NamedTuple):
    class_name: str | None
    split: str | None


@dataclass(eq=False)
class _Directory:
    """A node of the directory tree. `is_image_directory` marks a non-class such as images/."""

    name: str
    is_image_directory: bool = False
    image_paths: list[Path] = field(default_factory=list)
    children: dict[str, "_Directory"] = field(default_factory=dict)

    def walk_images(self) -> Iterator[Path]:
        yield from self.image_paths
        for child in self.children.values():
            yield from child.walk_images()

    def get_stems(self) -> set[str]:
        return {path.stem for path in self.walk_images()}

    def matches_pattern(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.fullmatch(self.name.lower()))


def parse_directory_tree(root: Path, image_paths: Sequence[Path]) -> dict[Path, DirectoryLabel]:
    """Return the class and split that each image's directories give. Masks are omitted."""
    tree = _Directory("")
    for path in image_paths:
        directory = tree
        for name in path.parts[len(root.parts) : -1]:
            if name not in directory.children:
                is_image_directory = bool(_IMAGE_DIRECTORY_PATTERN.fullmatch(name.lower()))
                directory.children[name] = _Directory(name, is_image_directory)
            directory = directory.children[name]
        directory.image_paths.append(path)
    _remove_masks(tree)
    labels = dict.fromkeys(tree.walk_images(), DirectoryLabel(None, None))
    directories = _get_content_directories(tree)
    if splits := _find_splits(directories):
        class_directories = {
            directory: _get_content_directories(directory, True) for directory in splits
        }
        if all(
            len(subdirectories) == 1 and _is_wrapper(subdirectories[0])
            for subdirectories in class_directories.values()
        ):
            class_directories = {
                d: _get_content_directories(subdirectories[0])
                for d, subdirectories in class_directories.items()
            }
        shared_names = {
            d.name
            for subdirectories in class_directories.values()
            if len(subdirectories) > 1
            for d in subdirectories
        }
        for directory, split in splits.items():
            labels |= dict.fromkeys(directory.walk_images(), DirectoryLabel(None, split))
            subdirectories = class_directories[directory]
            # test/test/1.jpg is unlabeled, unless another split has a class of that name.
            if (
                len(subdirectories) != 1
                or subdirectories[0].name in shared_names
                or not _is_placeholder(subdirectories[0])
            ):
                labels |= _label_classes(subdirectories, split)
    elif len(directories) != 1 or not _is_placeholder(directories[0]):
        labels |= _label_classes(directories, None)
    return labels


def _remove_masks(directory: _Directory) -> None:
    """Remove a_mask.png beside a.png, and directories that accompany an image directory."""
    stems = {path.stem for path in directory.image_paths}
    directory.image_paths = [
        path
        for path in directory.image_paths
        if not ((match := _MASK_FILE_PATTERN.fullmatch(path.stem)) and match[1] in stems)
    ]
    children = list(directory.children.values())
    mask_names = {child.name for child in children if _MASK_WORD_PATTERN.search(child.name.lower())}
    non_mask_children = [child for child in children if child.name not in mask_names]
    other_splits = {infer_split_from_path_component(child.name) for child in non_mask_children} - {
        None
    }
    # frames/ beside masks/ with the same stems holds images, but face/ beside mask/ is a class.
    if len(non_mask_children) == 1 and not other_splits and not non_mask_children[0].children:
        frame_stems = non_mask_children[0].get_stems()
        non_mask_children[0].is_image_directory |= any(
            _shares_stems(directory.children[name], frame_stems)
            and not _contains_color_photos(directory.children[name])
            for name in mask_names
            if not name.lower().endswith("mask")
        )
    image_stems = {
        stem for child in children if child.is_image_directory for stem in child.get_stems()
    }
    for child in children:
        if split := infer_split_from_path_component(child.name):
            is_mask = child.name in mask_names and split in other_splits
        else:
            is_mask = bool(image_stems) and (
                child.name in mask_names or _shares_stems(child, image_stems)
            )
        if is_mask and not child.is_image_directory:
            del directory.children[child.name]
        else:
            _remove_masks(child)


def _contains_color_photos(directory: _Directory) -> bool:
    """Return whether the first image of `directory` has too many colors to be a label mask.

    Numbered photos of face masks share their stems with the other class, as label masks do.
    """
    with suppress(UnreadableImageError):
        image = ImageLoader().load(next(directory.walk_images())).image
        return image.getcolors(_MAX_MASK_COLORS) is None
    return False


def _shares_stems(directory: _Directory, stems: set[str]) -> bool:
    directory_stems = directory.get_stems()
    return len(directory_stems & stems) > len(directory_stems) / 2


def _get_content_directories(directory: _Directory, is_split: bool = False) -> list[_Directory]:
    """Return the first level of subdirectories that is not structural."""
    subdirectories = _skip_containers(directory)
    if len(subdirectories) == 1 and _is_wrapper(subdirectories[0]):
        # The only directory of a split may be a class, unless it repeats the split's name.
        name = subdirectories[0].name
        if infer_split_from_path_component(name) if is_split else not parse_split_directory(name):
            return _get_content_directories(subdirectories[0], is_split)
    return subdirectories


def _skip_containers(directory: _Directory) -> list[_Directory]:
    subdirectories = []
    for child in directory.children.values():
        is_copy = len(child.children) > 1 and child.children.keys() <= directory.children.keys()
        if is_copy and infer_split_from_path_component(child.name) is None:
            continue  # An archive that also contains itself, such as flowers/flowers/.
        if _is_container(child) or child.is_image_directory:
            subdirectories += _skip_containers(child)
        elif not child.matches_pattern(_UNLABELED_DIRECTORY_PATTERN):
            subdirectories.append(child)
    return subdirectories


def _is_container(directory: _Directory) -> bool:
    """Return whether `directory` has a generic name, such as data/, and contains classes.

    photos/ is itself a class if its only subdirectories are splits that hold images directly.
    """
    return directory.matches_pattern(_CONTAINER_DIRECTORY_PATTERN) and any(
        child.children or not parse_split_directory(child.name)
        for child in directory.children.values()
    )


def _is_wrapper(directory: _Directory) -> bool:
    """Return whether `directory` only wraps subdirectories, as an extracted archive's root does.

    A wrapper may also contain a few images directly, such as a preview.
    """
    if not directory.image_paths:
        return bool(directory.children)
    nested_count = sum(1 for child in directory.children.values() for _ in child.walk_images())
    return len(directory.children) > 1 and nested_count > len(directory.image_paths)


def _is_placeholder(directory: _Directory) -> bool:
    """Return whether `directory`, which has no siblings, has a generic or split name."""
    is_generic = (
        directory.matches_pattern(_CONTAINER_DIRECTORY_PATTERN)
        or directory.name.lower() == "unknown"
    )
    return is_generic or parse_split_directory(directory.name) is not None


def _find_splits(directories: Sequence[_Directory]) -> dict[_Directory, str]:
    """Return the split of each of `directories` that is a split rather than a class.

    train/ is a split if it has subdirectories or is beside other splits, but a class beside bus/.
    """
    splits = {d: split for d in directories if (split := infer_split_from_path_component(d.name))}
    # seg_train and seg_test differ only in the split; toy_train and test_tube do not.
    names_without_split = {
        re.sub(rf"{split}|\d", "", d.name.lower()) for d, split in splits.items()
    }
    has_parallel_names = (
        len(names_without_split) == 1 and len({*map(normalize_split_name, splits.values())}) > 1
    )
    is_nested = any(d.children and parse_split_directory(d.name) for d in splits)
    is_complete = len(splits) == len(directories) and (
        has_parallel_names or all(parse_split_directory(d.name) for d in splits)
    )
    if not (is_nested or is_complete or (has_parallel_names and any(d.children for d in splits))):
        return {}
    normalized_names = {d: normalize_split_name(d.name) for d in directories}
    return {d: name for d, name in normalized_names.items() if name in (VALIDATION, TEST)} | splits


def _label_classes(
    directories: Sequence[_Directory], split: str | None
) -> dict[Path, DirectoryLabel]:
    labels: dict[Path, DirectoryLabel] = {}
    for directory in directories:
        name = normalize_class_name(decode_file_name(directory.name))
        labels |= dict.fromkeys(directory.walk_images(), DirectoryLabel(name, split))
        for child in () if split else _get_content_directories(directory):
            if inner_split := parse_split_directory(child.name):
                labels |= dict.fromkeys(child.walk_images(), DirectoryLabel(name, inner_split))
    return labels
