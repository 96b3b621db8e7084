"""COCO JSON: one file without splits, or a directory with images/ and a file per split."""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from foveate.data.dataset import Dataset, Sample
from foveate.data.writers.annotations import convert_tags_to_boxes, get_image_size, round_coordinate
from foveate.data.writers.data_loss import (
    DataLoss,
    DataLossCounts,
    count_box_flags,
    count_grouped_samples,
    count_image_ids,
)
from foveate.data.writers.images import assign_file_names, copy_image_files, get_relative_paths
from foveate.data.writers.splits import OTHER_SPLIT, assign_standard_splits


def write_file(dataset: Dataset, path: Path, losses: DataLossCounts) -> None:
    dataset = _prepare_dataset(dataset, losses)
    losses[DataLoss.SPLITS] += sum(bool(sample.splits) for sample in dataset.samples)
    if (image_ids := _parse_image_ids(dataset.samples)) is None:
        losses[DataLoss.IMAGE_IDS] += count_image_ids(dataset.samples)
        image_ids = [*range(1, len(dataset) + 1)]
    file_names = get_relative_paths(dataset.paths, path.parent)
    path.write_bytes(_encode_document(dataset, file_names, image_ids))


def write_directory(dataset: Dataset, directory: Path, losses: DataLossCounts) -> None:
    dataset = _prepare_dataset(dataset, losses)
    file_names = assign_file_names(dataset.paths, losses)
    indices_by_file = defaultdict(list)
    for index, splits in enumerate(assign_standard_splits(dataset.samples, losses)):
        stems = [split if split == OTHER_SPLIT else f"instances_{split}" for split in splits]
        for stem in stems or ["instances"]:
            indices_by_file[f"{stem}.json"].append(index)

    (directory / "annotations").mkdir()
    renumbered_indices: set[int] = set()
    for name, indices in indices_by_file.items():
        # Ids need to be unique only within a file, and many exports restart them in each split.
        subset = dataset.with_samples(dataset.samples[index] for index in indices)
        if (image_ids := _parse_image_ids(subset.samples)) is None:
            renumbered_indices.update(indices)
            image_ids = [index + 1 for index in indices]
        document = _encode_document(subset, [file_names[index] for index in indices], image_ids)
        (directory / "annotations" / name).write_bytes(document)
    losses[DataLoss.IMAGE_IDS] += count_image_ids(
        dataset.samples[index] for index in renumbered_indices
    )
    copy_image_files(dataset.paths, [directory / "images" / name for name in file_names])


def _prepare_dataset(dataset: Dataset, losses: DataLossCounts) -> Dataset:
    dataset = convert_tags_to_boxes(dataset, losses)
    category_ids = _assign_category_ids(dataset)
    losses[DataLoss.CLASS_IDS] += len(dataset.class_ids.items() - category_ids.items())
    losses[DataLoss.DIFFICULT_FLAGS] += count_box_flags(dataset.samples)[DataLoss.DIFFICULT_FLAGS]
    losses[DataLoss.GROUPS] += count_grouped_samples(dataset.samples)
    return dataset


def _assign_category_ids(dataset: Dataset) -> dict[str, int]:
    """Return `dataset.class_ids` if complete and ascending, or else ids counted from 1.

    Category ids define the class order when the file is read back.
    """
    ids = {name: dataset.class_ids[name] for name in dataset.classes if name in dataset.class_ids}
    if len(ids) == len(dataset.classes) and all(a < b for a, b in pairwise(ids.values())):
        return ids
    return {name: index for index, name in enumerate(dataset.classes, 1)}


def _parse_image_ids(samples: Sequence[Sample]) -> list[int] | None:
    """Return the sample ids as distinct 64-bit integers (VOC's 000012 is 12), or else None."""
    id_strings = [str(sample.id) for sample in samples]
    ids = [int(text) for text in id_strings if text.isdecimal() and len(text) <= 18]
    return ids if len(set(ids)) == len(samples) else None


def _encode_document(dataset: Dataset, file_names: list[str], image_ids: list[int]) -> bytes:
    category_ids = _assign_category_ids(dataset)
    images = []
    annotations: list[dict[str, Any]] = []
    for sample, file_name, image_id in zip(dataset.samples, file_names, image_ids, strict=True):
        width, height = get_image_size(sample)
        images.append({"id": image_id, "file_name": file_name, "width": width, "height": height})
        for box in sample.boxes or ():
            x1, y1, x2, y2 = box.xyxy
            bbox = [round_coordinate(value) for value in (x1, y1, x2 - x1, y2 - y1)]
            annotations.append(
                {
                    "id": len(annotations) + 1,  # COCOeval uses the id 0 for "unmatched".
                    "image_id": image_id,
                    "category_id": category_ids[box.class_name],
                    "bbox": bbox,
                    "area": round_coordinate(bbox[2] * bbox[3]),
                    "iscrowd": int(box.crowd),
                    "segmentation": [],
                }
            )
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    document = {"categories": categories, "images": images, "annotations": annotations}
    # pycocotools opens the file in the locale's encoding, so the JSON must be ASCII.
    return json.dumps({"info": {}, "licenses": [], **document}, separators=(",", ":")).encode()
