"""YOLO as Ultralytics reads it: data.yaml, and images/ beside labels/."""

from pathlib import Path

import yaml

from foveate.data.dataset import Dataset, Sample
from foveate.data.split_names import TEST, TRAIN, TRAINVAL, VALIDATION, normalize_split_name
from foveate.data.writers.annotations import clip_boxes, convert_tags_to_boxes, get_image_size
from foveate.data.writers.data_loss import (
    DataLoss,
    DataLossCounts,
    count_box_flags,
    count_grouped_samples,
    count_image_ids,
)
from foveate.data.writers.images import assign_file_names, copy_image_files
from foveate.data.writers.splits import assign_standard_splits, select_primary_split

_IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".heic", ".heif", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
)


def write_directory(dataset: Dataset, directory: Path, losses: DataLossCounts) -> None:
    dataset = clip_boxes(convert_tags_to_boxes(dataset, losses), losses)
    class_ids = {name: index for index, name in enumerate(dataset.classes)}
    file_names = [Path(name) for name in assign_file_names(dataset.paths, losses)]
    losses.update(count_box_flags(dataset.samples))
    losses[DataLoss.CLASS_IDS] += len(dataset.class_ids.items() - class_ids.items())
    losses[DataLoss.IMAGE_IDS] += count_image_ids(dataset.samples)
    losses[DataLoss.GROUPS] += count_grouped_samples(dataset.samples)
    losses[DataLoss.UNSUPPORTED_IMAGES] += sum(
        name.suffix.lower() not in _IMAGE_SUFFIXES for name in file_names
    )

    subdirectories = _assign_subdirectories(dataset, losses)
    for subdirectory in set(subdirectories):
        (directory / "labels" / subdirectory).mkdir(parents=True, exist_ok=True)
    destinations = []
    for sample, subdirectory, name in zip(dataset.samples, subdirectories, file_names, strict=True):
        label_path = directory / "labels" / subdirectory / f"{name.stem}.txt"
        label_path.write_text(_format_rows(sample, class_ids), newline="\n")
        destinations.append(directory / "images" / subdirectory / name)

    # Without `path`, Ultralytics resolves the splits against the directory of data.yaml.
    config = {
        **_build_split_entries(subdirectories, losses),
        "names": dict(enumerate(dataset.classes)),
    }
    text = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
    (directory / "data.yaml").write_text(text, "utf-8")
    copy_image_files(dataset.paths, destinations)


def _assign_subdirectories(dataset: Dataset, losses: DataLossCounts) -> list[str]:
    """Return each sample's split name, or "" for every sample if `dataset` has no splits."""
    split_losses = DataLossCounts()
    sample_splits = assign_standard_splits(dataset.samples, split_losses)
    subdirectories = [select_primary_split(splits) or "" for splits in sample_splits]
    subdirectories = [TRAIN if name == TRAINVAL else name for name in subdirectories]
    split_losses[DataLoss.SPLITS] = sum(
        any(normalize_split_name(split) != subdirectory for split in sample.splits)
        for sample, subdirectory in zip(dataset.samples, subdirectories, strict=True)
    )
    losses.update(split_losses)
    return subdirectories


def _build_split_entries(subdirectories: list[str], losses: DataLossCounts) -> dict[str, str]:
    """Return the image directory of each split for data.yaml, which requires train and val."""
    present_splits = [split for split in (TRAIN, VALIDATION, TEST) if split in subdirectories]
    entries = {TRAIN: "" if present_splits else "images", VALIDATION: ""}
    entries |= {split: f"images/{split}" for split in present_splits}
    if not entries[VALIDATION]:
        # Ultralytics selects its checkpoint on val, so the test split must not replace it.
        entries[VALIDATION] = entries[TRAIN]
        losses[DataLoss.VALIDATION_ON_TRAIN] += sum(name in (TRAIN, "") for name in subdirectories)
    return entries


def _format_rows(sample: Sample, class_ids: dict[str, int]) -> str:
    width, height = get_image_size(sample)
    rows = []
    for box in sample.boxes or ():
        x1, y1, x2, y2 = box.xyxy
        center = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height
        values = (*center, (x2 - x1) / width, (y2 - y1) / height)
        rows.append(f"{class_ids[box.class_name]} {' '.join(f'{value:.8f}' for value in values)}\n")
    return "".join(rows)
