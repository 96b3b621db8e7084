"""Joining candidates to the images and classes of a labeled data set."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foveate.console import format_items
from foveate.data.candidates.table import CandidateTable, ImageRecord, get_image_stem
from foveate.data.dataset import UNIT_SIZE, ClassIdMap, Dataset, RawDetections, Sample
from foveate.data.diagnostics import format_diagnostic
from foveate.data.image import read_upright_size
from foveate.errors import FoveateError

_MAX_CLASSES_IN_DIAGNOSTIC = 100


def join_candidates(
    table: CandidateTable,
    subsets: Sequence[Dataset],
    dataset: Dataset,
    training_id_map: ClassIdMap | None,
) -> tuple[list[Dataset], list[str]]:
    """Return the `subsets` of `dataset` with their candidates, and diagnostics on the join keys.

    Candidates for the other images of `dataset` are skipped.

    Args:
        training_id_map: The class ids of the candidates that a model was trained on.
    """
    samples = [sample for subset in subsets for sample in subset.samples]
    used_paths = {sample.path for sample in samples}
    unused_samples = [sample for sample in dataset.samples if sample.path not in used_paths]
    reference_images = [_create_image_record(sample) for sample in (*samples, *unused_samples)]
    sample_indices, image_key_name = match_images(
        table, reference_images, dataset.source, len(samples)
    )
    matches = {
        index: (image, rows)
        for index, image, rows in zip(
            sample_indices, table.images, table.group_rows_by_image(), strict=True
        )
        if index is not None and index < len(samples)
    }
    top_rows = [
        (samples[index], rows[table.scores[rows].argmax()])
        for index, (_, rows) in matches.items()
        if len(rows)
    ]
    if not top_rows:
        cause = f"has no candidates for any of the {len(samples)} selected images"
        raise FoveateError(table.source, cause, "Set --split to the split of the candidates")

    class_names, class_key_name = _match_classes(table, dataset, top_rows, training_id_map)
    has_known_class = np.isin(table.labels, list(class_names))
    no_match = ImageRecord(0), np.zeros(0, np.intp)
    joined_samples = iter(
        _attach_candidates(sample, table, image, rows[has_known_class[rows]])
        for index, sample in enumerate(samples)
        for image, rows in [matches.get(index, no_match)]
    )
    id_map = ClassIdMap(class_names, table.is_yolo)
    joined_subsets = [
        replace(
            subset, samples=tuple(next(joined_samples) for _ in subset.samples), class_id_map=id_map
        )
        for subset in subsets
    ]
    mapping_items = [f"{class_id} = {name}" for class_id, name in sorted(class_names.items())]
    skipped_ids = set(table.labels[~has_known_class].tolist())
    skipped_classes = sorted({table.class_names[class_id] for class_id in skipped_ids})
    return joined_subsets, [
        f"Images joined by {image_key_name}: {len(matches)} of {len(samples)} have candidates.",
        *format_diagnostic(
            f"Classes joined by {class_key_name}", mapping_items, limit=_MAX_CLASSES_IN_DIAGNOSTIC
        ),
        *format_diagnostic(
            "Skipped candidates of classes that are not in the labels", skipped_classes
        ),
    ]


def match_images(
    table: CandidateTable,
    reference_images: Sequence[ImageRecord],
    source: Path,
    preferred_count: int = 0,
    require_all: bool = True,
) -> tuple[list[int | None], str]:
    """Return the index in `reference_images` of each of `table.images`, and the join key name.

    Args:
        source: The origin of `reference_images`, for error messages.
        preferred_count: The number of leading `reference_images` that take precedence over others
            with the same key, since ids often restart in each split.
        require_all: Raise if an image with candidates is not in `reference_images`.
    """
    reference_stems = [
        _normalize_key(get_image_stem(image.name or "")) for image in reference_images
    ]
    reference_ids = [_normalize_key(image.id) for image in reference_images]
    stems = [_normalize_key(get_image_stem(image.name or str(image.id))) for image in table.images]
    ids = [_normalize_key(image.id) for image in table.images]
    has_names = any(image.name for image in table.images)
    if has_names:
        # Frames in different directories may have equal stems, and then only the ids are unique.
        use_stems = table.is_normalized or len(set(stems)) == len(stems)
    else:
        use_stems = len(set(stems) & set(reference_stems)) > len(set(ids) & set(reference_ids))
        # Integer ids are read as stems only if every id matches a stem.
        has_string_ids = all(isinstance(image.id, str) for image in table.images)
        use_stems &= has_string_ids or set(stems) <= set(reference_stems)
    join_keys, reference_keys = (stems, reference_stems) if use_stems else (ids, reference_ids)
    key_name = "file stem" if use_stems else "image id"

    indices_by_key = defaultdict(list)
    for index, key in enumerate(reference_keys):
        indices_by_key[key].append(index)
    matched_indices: list[int | None] = []
    for key in join_keys:
        indices = [i for i in indices_by_key[key] if i < preferred_count] or indices_by_key[key]
        if len(indices) > 1 and (not preferred_count or indices[0] < preferred_count):
            names_text = format_items([reference_images[index].name for index in indices])
            cause = f"the {key_name} {key} matches several images ({names_text})"
            remedy = f"Use one split, or assign each image a unique {key_name}"
            raise FoveateError(source, cause, remedy if has_names else "Add file_name to each row")
        matched_indices.append(indices[0] if indices else None)
    if len(set(join_keys)) < len(join_keys):
        duplicate_key = next(key for key in join_keys if join_keys.count(key) > 1)
        cause = f"has several images with the {key_name} {duplicate_key}"
        raise FoveateError(table.source, cause, "Pass the candidates of a single detector run")
    is_unmatched = np.array([index is None for index in matched_indices], bool)[table.image_indices]
    if require_all and is_unmatched.any():
        key = join_keys[table.image_indices[is_unmatched.argmax()]]
        cause = f"has the {key_name} {key}, which is not in {source}"
        table.reject_rows(is_unmatched, cause, "Add these images to the labels, even if empty")
    return matched_indices, key_name


def _normalize_key(name: int | str) -> str:
    """Return `name` in NFC form without leading zeros.

    Detectors convert the stem 000012 to the id 12, and macOS decomposes accented characters.
    """
    text = unicodedata.normalize("NFC", str(name))
    return text.lstrip("0") or "0" if text.isdecimal() else text


def _create_image_record(sample: Sample) -> ImageRecord:
    image_id = get_image_stem(sample.path) if sample.id is None else sample.id
    return ImageRecord(image_id, str(sample.path))


def _match_classes(
    table: CandidateTable,
    dataset: Dataset,
    top_rows: Collection[tuple[Sample, int]],
    training_id_map: ClassIdMap | None,
) -> tuple[dict[int, str], str]:
    """Return the data set's class name for each of the table's ids, and the join key's name.

    Args:
        top_rows: Each sample with the row of its highest-scoring candidate.
    """
    if table.class_names:
        _check_class_ids(table, table.class_names, "the class list of the candidates")
        classes_by_key = {name.casefold(): name for name in dataset.classes}
        class_names = {
            class_id: name if name in dataset.classes else classes_by_key[name.casefold()]
            for class_id, name in table.class_names.items()
            if name.casefold() in classes_by_key
        }
        if class_names:
            return class_names, "name"
        if not all(name.isdecimal() for name in dataset.classes):
            names_text = format_items([*table.class_names.values()])
            cause = f"has no class in common with {dataset.source} (its classes: {names_text})"
            raise FoveateError(
                table.source, cause, "Use the same class names in the candidates and the labels"
            )

    mappings = {"the ids of training": dict(training_id_map.names)} if training_id_map else {}
    mappings["id"] = {class_id: name for name, class_id in dataset.class_ids.items()}
    if table.is_normalized or dataset.format != "COCO":
        # Formats number their classes differently, so use the mapping that best fits the labels.
        mappings["index, from 0"] = dict(enumerate(dataset.classes))
        mappings["index, from 1"] = dict(enumerate(dataset.classes, 1))

    def score_mapping(key_name: str) -> tuple[int, int]:
        mapping = mappings[key_name]
        is_correct = (
            mapping.get(int(table.labels[row])) in sample.tags for sample, row in top_rows
        )
        return sum(is_correct), int(np.isin(table.labels, list(mapping)).sum())

    key_name = max(mappings, key=score_mapping)
    _check_class_ids(table, mappings[key_name], str(dataset.source))
    return mappings[key_name], key_name


def _check_class_ids(table: CandidateTable, known_ids: Collection[int], source_name: str) -> None:
    is_unknown = ~np.isin(table.labels, list(known_ids))
    if is_unknown.any():
        class_id = table.labels[is_unknown.argmax()]
        cause = f"has the class id {class_id}, which is not in {source_name}"
        table.reject_rows(is_unknown, cause, "Use the class ids of the labels, or add class names")


def _attach_candidates(
    sample: Sample, table: CandidateTable, image: ImageRecord, rows: NDArray[np.intp]
) -> Sample:
    """Return `sample` with the candidates in `rows`, in the unit of the sample's boxes."""
    boxes = table.boxes[rows]
    if len(rows) and table.is_normalized != (sample.size == UNIT_SIZE):
        scale = np.tile(_resolve_image_size(sample, image), 2)
        boxes = boxes * scale if table.is_normalized else boxes / scale
    candidates = RawDetections(
        boxes.astype(np.float32), table.scores[rows].astype(np.float32), table.labels[rows]
    )
    return replace(sample, candidates=candidates)


def _resolve_image_size(sample: Sample, image: ImageRecord) -> tuple[int, int]:
    if size := image.size if sample.size in (None, UNIT_SIZE) else sample.size:
        return size
    if sample.path.is_file():
        return read_upright_size(sample.path)
    cause = "has no known size, which is needed to compare normalized boxes with boxes in pixels"
    raise FoveateError(sample.path.name, cause, "Set --images to the image directory")
