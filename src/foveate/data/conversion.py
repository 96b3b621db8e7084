"""Converting labels between formats, without torch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foveate.console import logger
from foveate.data.checks.boxes import align_boxes_to_images, find_box_problems
from foveate.data.dataset import UNIT_SIZE, Dataset
from foveate.data.file_search import find_files
from foveate.data.inputs import StrPath
from foveate.data.memory.store import MemoryPath
from foveate.data.read import open_dataset
from foveate.data.writers import WRITERS
from foveate.data.writers.data_loss import DataLoss, DataLossCounts
from foveate.data.writers.output import (
    check_inputs_outside_output,
    check_output_path,
    stage_directory,
    stage_file,
)
from foveate.errors import FoveateError

# An output path with one of these suffixes denotes a file, so it is never created as a directory.
_FILE_SUFFIXES = frozenset(
    {".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".xml", ".xmp", ".yaml", ".yml", ".txt"}
    | {".gz", ".zip"}
)


@dataclass(frozen=True)
class ConversionResult:
    """The output path, image count and information loss of `convert` or `write_prelabels`.

    Attributes:
        losses: The nonzero count of each kind of information loss, such as `{"crowd_flags": 2}`.
    """

    path: Path
    image_count: int
    losses: dict[str, int]


def convert(
    data: StrPath | Dataset,
    format: str,
    out: StrPath,
    *,
    overwrite: bool = False,
    **read_options: Any,
) -> ConversionResult:
    """Write the labels of `data` in `format`, and log a warning for each kind of information loss.

    Args:
        format: "coco", "yolo", "voc" or "csv".
        out: A directory for the labels and copies of the images, or a .json (coco) or .csv file
            that refers to the original images.
        overwrite: Replace an existing file, or an earlier conversion in a directory.
        read_options: `images`, `image_column`, `label_columns`, `separator` and `group_by`, as for
            `train`.
    """
    path = Path(out)
    if format not in WRITERS:
        raise FoveateError("--format", f"{format!r} is unknown", f"Use one of {', '.join(WRITERS)}")
    check_output_suffix(path, format)
    writer = WRITERS[format]
    write_file = writer.write_file if path.suffix.lower() == writer.file_suffix else None
    check_output_path(path, is_directory=write_file is None, overwrite=overwrite)

    dataset = open_dataset(data, **read_options)
    if any(isinstance(image_path, MemoryPath) for image_path in dataset.paths):
        raise FoveateError(dataset.source, "has images that are not files", "Save them first")
    check_inputs_outside_output(path, _list_inputs(dataset))
    losses = DataLossCounts()
    if not writer.supports_tags or any(sample.boxes for sample in dataset.samples):
        dataset = _align_samples_to_images(dataset, losses)

    with (stage_file if write_file else stage_directory)(path) as temporary_path:
        (write_file or writer.write_directory)(dataset, temporary_path, losses)
        image_count = _count_written_images(dataset, losses)

    result = report_output(path, image_count, losses)
    if format == "coco" and write_file and losses[DataLoss.SPLITS]:
        logger.warning("A COCO file has no splits. To keep the splits, set --out to a directory.")
    if path.resolve().is_relative_to(dataset.source.resolve()):
        logger.warning(f"{path} is inside {dataset.source}, and will be read as a part of it.")
    return result


def check_output_suffix(path: Path, format: str) -> None:
    """Raise if `path` names a kind of file that `format` does not write."""
    file_suffix = WRITERS[format].file_suffix if format in WRITERS else None
    if (suffix := path.suffix.lower()) in _FILE_SUFFIXES and suffix != file_suffix:
        alternative = f" or a {file_suffix} file" if file_suffix else ""
        cause = f"--format {format} does not write a {suffix} file"
        raise FoveateError(path, cause, f"Set --out to a directory{alternative}")


def report_output(path: Path, image_count: int, losses: DataLossCounts) -> ConversionResult:
    """Log the image count and a warning for each kind of loss, and return them."""
    logger.info(f"Wrote the labels of {image_count} images to {path}.")
    nonzero_losses = {loss: losses[loss] for loss in DataLoss if losses[loss]}
    for loss, count in nonzero_losses.items():
        logger.warning(f"{loss.value}: {count}.")
    loss_counts = {loss.name.lower(): count for loss, count in nonzero_losses.items()}
    return ConversionResult(path, image_count, loss_counts)


def _list_inputs(dataset: Dataset) -> Iterator[Path]:
    """Yield the image paths and all source files, since readers do not report which they open."""
    yield dataset.source.resolve()
    yield from dataset.paths
    yield from find_files(dataset.source)


def _align_samples_to_images(dataset: Dataset, losses: DataLossCounts) -> Dataset:
    """Return `dataset` with image sizes after EXIF orientation, and boxes as used in training."""
    declared_samples = [s if s.boxes else replace(s, boxes=()) for s in dataset.samples]
    aligned_dataset = align_boxes_to_images(dataset.with_samples(declared_samples))
    aligned_samples_by_path = {sample.path: sample for sample in aligned_dataset.samples}
    # Explaining a mismatch opens the image again, so only the affected samples are passed.
    mismatched_samples = (
        sample
        for sample in declared_samples
        if (aligned_sample := aligned_samples_by_path.get(sample.path)) is None
        or aligned_sample.boxes != sample.boxes
        or sample.size not in (None, aligned_sample.size)
    )
    for problem in find_box_problems(dataset.with_samples(mismatched_samples)):
        logger.warning(str(problem))
    # UNIT_SIZE marks an unreadable image whose boxes are still normalized.
    samples = [sample for sample in aligned_dataset.samples if sample.size not in (None, UNIT_SIZE)]
    losses[DataLoss.UNSIZED_IMAGES] += len(dataset) - len(samples)
    return dataset.with_samples(samples)


def _count_written_images(dataset: Dataset, losses: DataLossCounts) -> int:
    if image_count := len(dataset) - losses[DataLoss.UNLABELLED_IMAGES]:
        return image_count
    cause = "has no readable image with labels that this format can store"
    raise FoveateError(dataset.source, cause, "Run foveate check on the data set")
