"""Grouping related images, so that no group spans the training and validation splits."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags

from foveate.console import logger
from foveate.data.dataset import Dataset
from foveate.data.image import read_exif
from foveate.data.names import decode_file_name, normalize_class_name
from foveate.data.parallel import map_in_threads
from foveate.data.split_names import match_split_name
from foveate.errors import FoveateError, UnreadableImageError

_BURST_GAP = timedelta(seconds=60)
# A chain is a cluster of near-duplicates, such as a video, that is too large to hold out whole.
_MIN_CHAIN_LENGTH, _CHAIN_DATASET_FRACTION, _CHAIN_CLASS_FRACTION = 10, 0.25, 0.5
_MIN_BLOCK_FRACTION = 0.05
# A directory level is a class level if it matches a tag for this fraction of the samples.
_CLASS_LEVEL_FRACTION = 0.9
_ROBOFLOW_SUFFIX_PATTERN = re.compile(r"\.rf\.[0-9a-zA-Z]{20,32}\.\w+$")


def parse_group_column(group_by: str | None) -> str | None:
    """Return the table column that `--group-by` refers to, or None for a built-in rule."""
    if not group_by or group_by in _GROUPING_FUNCTIONS:
        return None
    return group_by.removeprefix("column:")


def assign_groups(dataset: Dataset, group_by: str) -> Dataset:
    """Set each sample's `group` by a built-in rule. Groups of a column are set by the reader."""
    if compute_groups := _GROUPING_FUNCTIONS.get(group_by):
        assignments = zip(dataset.samples, compute_groups(dataset), strict=True)
        dataset = dataset.with_samples(
            replace(sample, group=group) for sample, group in assignments
        )
    group_sizes = Counter(sample.group for sample in dataset.samples)
    if not (group_count := len(group_sizes) - (None in group_sizes)):
        remedy = "Set --group-by to folder, time or a column that has values, or omit it"
        cause = _NO_GROUP_CAUSES.get(group_by, f"has no values in a column {group_by!r}")
        raise FoveateError(dataset.source, cause, remedy)
    logger.info(
        f"  Groups by {group_by}: {group_count}. Images without a group: {group_sizes[None]}."
    )
    return dataset


def group_near_duplicates(
    dataset: Dataset,
    near_duplicates: Iterable[Sequence[Path]],
    mutual_neighbors: Mapping[Path, Path],
    holdout_fraction: float,
) -> Dataset:
    """Merge the groups of images that are near-duplicates.

    A chain is cut into blocks of about `holdout_fraction` of its length, except for samples that
    already have a group.
    """
    samples = dataset.samples
    index_by_path = {path: index for index, path in enumerate(dataset.paths)}
    existing_groups = _get_nonsingleton_groups([sample.group for sample in samples])
    clusters, chain_count = [*existing_groups, *_find_roboflow_augmentations(dataset.paths)], 0
    class_sizes = Counter(tag for sample in samples for tag in sample.tags)
    for paths in near_duplicates:
        indices = [index_by_path[path] for path in paths if path in index_by_path]
        if not _is_chain(dataset, indices, class_sizes):
            clusters.append(indices)
        elif ungrouped_paths := [samples[i].path for i in indices if samples[i].group is None]:
            blocks = _split_chain(ungrouped_paths, mutual_neighbors, holdout_fraction)
            clusters += [[index_by_path[path] for path in block] for block in blocks]
            chain_count += 1
    if chain_count:
        logger.info(
            f"Long sequences of similar images ({chain_count}) are held out in contiguous blocks."
        )
    pairs = [(indices[0], index) for indices in clusters for index in indices[1:]]
    components = find_connected_components(len(samples), np.array(pairs, np.intp).reshape(-1, 2).T)
    if len(existing_groups) > 1 and len(components) == 1:
        logger.warning(
            "Near-duplicates connect all groups, so they cannot be kept on one side of the split."
        )
        return dataset
    regrouped_samples = list(samples)
    for indices in components:
        for index in indices:
            regrouped_samples[index] = replace(samples[index], group=str(samples[indices[0]].path))
    return dataset.with_samples(regrouped_samples)


def get_group_indices(groups: Sequence[Hashable]) -> list[list[int]]:
    """Return the indices of each group. An item whose group is None forms a group of its own."""
    indices_by_group = defaultdict(list)
    for index, group in enumerate(groups):
        indices_by_group[(index,) if group is None else group].append(index)
    return list(indices_by_group.values())


def find_connected_components(node_count: int, pairs: ArrayLike) -> list[list[int]]:
    """Return the components with two or more nodes of the graph with the edges `pairs` [2, P]."""
    from scipy.sparse import coo_array, csgraph  # Deferred: the import is slow.

    source_nodes, target_nodes = np.asarray(pairs)
    graph = coo_array(
        (np.ones(len(source_nodes), bool), (source_nodes, target_nodes)),
        shape=(node_count, node_count),
    )
    component_ids = csgraph.connected_components(graph, directed=False)[1]
    return _get_nonsingleton_groups(component_ids.tolist())


def _get_nonsingleton_groups(groups: Sequence[Hashable]) -> list[list[int]]:
    """Return the indices of each group that has two or more members."""
    return [indices for indices in get_group_indices(groups) if len(indices) > 1]


def _find_roboflow_augmentations(paths: Sequence[Path]) -> list[list[int]]:
    """Return the indices of each image's Roboflow augmentations, named SOURCE.rf.HASH.jpg."""
    suffixes = (_ROBOFLOW_SUFFIX_PATTERN.search(str(path)) for path in paths)
    sources = [suffix and suffix.string[: suffix.start()] for suffix in suffixes]
    return _get_nonsingleton_groups(sources)


def _is_chain(dataset: Dataset, indices: Sequence[int], class_sizes: Mapping[str, int]) -> bool:
    tag_counts = Counter(tag for index in indices for tag in dataset.samples[index].tags)
    dominates_class = any(
        count >= _MIN_CHAIN_LENGTH and count > _CHAIN_CLASS_FRACTION * class_sizes[tag]
        for tag, count in tag_counts.items()
    )
    min_length = max(_MIN_CHAIN_LENGTH, _CHAIN_DATASET_FRACTION * len(dataset))
    return dominates_class or len(indices) >= min_length


def _split_chain(
    chain: Sequence[Path], mutual_neighbors: Mapping[Path, Path], fraction: float
) -> list[list[Path]]:
    """Cut each directory's images into contiguous blocks. Mutual neighbors share a block."""
    block_count = round(1 / max(fraction, _MIN_BLOCK_FRACTION))
    representatives = dict.fromkeys(mutual_neighbors.get(path, path) for path in chain)
    paths_by_directory = defaultdict(list)
    for representative in representatives:
        paths_by_directory[representative.parent].append(representative)
    block_ids = {
        representative: (directory, index * block_count // len(paths))
        for directory, paths in paths_by_directory.items()
        for index, representative in enumerate(paths)
    }
    blocks = get_group_indices([block_ids[mutual_neighbors.get(path, path)] for path in chain])
    return [[chain[index] for index in indices] for indices in blocks]


def _group_by_directory(dataset: Dataset) -> Iterator[str | None]:
    """Yield each sample's directory without class and split levels: cat/north gives north."""
    absolute_paths = {path.parent: path.parent.absolute() for path in dataset.paths}
    depth = len(Path(os.path.commonpath(list(absolute_paths.values()))).parts)
    parts_by_directory = {
        directory: [
            normalize_class_name(decode_file_name(part))
            for part in absolute_path.parts[depth:]
            if not match_split_name(part)
        ]
        for directory, absolute_path in absolute_paths.items()
    }
    class_match_counts = Counter(
        level
        for sample in dataset.samples
        for level, name in enumerate(parts_by_directory[sample.path.parent])
        if name.casefold() in map(str.casefold, sample.tags)
    )
    min_count = _CLASS_LEVEL_FRACTION * len(dataset)
    class_levels = {level for level, count in class_match_counts.items() if count >= min_count}
    for path in dataset.paths:
        parts = enumerate(parts_by_directory[path.parent])
        group_parts = (name for level, name in parts if level not in class_levels)
        yield "/".join(group_parts) or None


def _group_by_burst(dataset: Dataset) -> list[str | None]:
    """Return each sample's burst: images of one camera with no gap longer than `_BURST_GAP`."""
    capture_metadata = map_in_threads(_read_capture_metadata, dataset.paths)
    captures = [(capture, index) for index, capture in enumerate(capture_metadata) if capture]
    burst_names: list[str | None] = [None] * len(dataset)
    burst_name, last_camera, last_time = "", None, datetime.min
    for (camera, timestamp), index in sorted(captures):
        if camera != last_camera or timestamp - last_time > _BURST_GAP:
            burst_name = f"{timestamp} {camera}".strip()
        burst_names[index] = burst_name
        last_camera, last_time = camera, timestamp
    return burst_names


def _read_capture_metadata(path: Path) -> tuple[str, datetime] | None:
    """Return the camera and the capture time from EXIF, or None if there is no valid time."""
    with suppress(UnreadableImageError, ValueError):
        fields = read_exif(path)
        model, serial, original_time, modified_time = (
            str(fields.get(tag, "")).strip("\0 ") for tag in _EXIF_TAGS
        )
        timestamp = (original_time or modified_time)[:19].replace("-", ":")
        return f"{model} {serial}".strip(), datetime.strptime(timestamp, "%Y:%m:%d %H:%M:%S")
    return None


_EXIF_TAGS = [
    ExifTags.Base[name] for name in ("Model", "BodySerialNumber", "DateTimeOriginal", "DateTime")
]
_GROUPING_FUNCTIONS: dict[str, Callable[[Dataset], Iterable[str | None]]] = {
    "folder": _group_by_directory,
    "time": _group_by_burst,
}
_NO_GROUP_CAUSES = {
    "folder": "has no directories for --group-by folder, other than class and split directories",
    "time": "has no image with an EXIF capture time for --group-by time",
}
