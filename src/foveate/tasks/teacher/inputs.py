"""Converting `--classes` and `--unlabeled` to a data set whose new samples have unknown tags."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from foveate.console import logger
from foveate.data.dataset import Dataset, Sample
from foveate.data.groups import assign_groups, parse_group_column
from foveate.data.image import ImageLoader
from foveate.data.inputs import ImageInputs, TrainingSplits, iterate_images, load_training_splits
from foveate.data.memory.images import is_path
from foveate.data.memory.store import ImageStore
from foveate.data.read import LabeledData, open_dataset
from foveate.data.splits import select_validation_split
from foveate.errors import FoveateError


def load_teacher_inputs(
    data: Any,
    unlabeled: ImageInputs | None,
    classes: Sequence[str],
    val: LabeledData | None,
    split: str | None,
    group_by: str,
    **read_options: Any,
) -> tuple[TrainingSplits, Dataset]:
    """Return the user's labeled splits, and the images to label.

    Without `unlabeled`, those are the images of `data`, and the splits have no training sample.
    """
    if unlabeled is not None:
        splits = load_training_splits(data, val, split, None, group_by, **read_options)
        splits = _add_classes(splits, classes)
        return splits, _read_unlabeled_images(unlabeled, splits.training.classes, group_by)
    if split or parse_group_column(group_by):
        flag = "--split" if split else f"--group-by {group_by}"
        raise FoveateError(flag, "needs a label file, which --classes does not read", "Omit it")
    images = _read_unlabeled_images(data, classes, group_by)
    training, validation = images.with_samples(()), None
    if val is not None:
        validation = select_validation_split(open_dataset(val, **read_options), training)
    return TrainingSplits(training, training, validation), images


def _read_unlabeled_images(inputs: ImageInputs, classes: Sequence[str], group_by: str) -> Dataset:
    """Return a sample for each image of `inputs`, with all of `classes` unknown."""
    source = Path("images")
    if isinstance(inputs, str | PathLike) and not (source := Path(inputs)).is_dir():
        remedy = "Pass a directory of images. To use labels too, pass the directory to --unlabeled"
        raise FoveateError(source, "is not a directory", remedy)
    unknown_tags = frozenset(classes)
    paths = dict.fromkeys(_iterate_paths(inputs))
    samples = tuple(Sample(path, unknown_tags=unknown_tags) for path in paths)
    logger.info(f"{source}: {len(samples)} images to label. Any labels among them are not read.")
    dataset = Dataset(source, "unlabeled images", tuple(classes), samples)
    has_groups = group_by and not parse_group_column(group_by)
    return assign_groups(dataset, group_by) if has_groups else dataset


def _add_classes(splits: TrainingSplits, classes: Sequence[str]) -> TrainingSplits:
    """Return `splits` with `classes` added, as unknown tags of the labeled training images."""

    def extend_dataset(dataset: Dataset) -> Dataset:
        known_names = {name.casefold() for name in dataset.classes}
        names = [name for name in classes if name.casefold() not in known_names]
        samples = (replace(x, unknown_tags=x.unknown_tags.union(names)) for x in dataset.samples)
        return replace(dataset, classes=(*dataset.classes, *names), samples=tuple(samples))

    return splits._replace(
        dataset=extend_dataset(splits.dataset), training=extend_dataset(splits.training)
    )


def _iterate_paths(inputs: ImageInputs) -> Iterator[Path]:
    store = ImageStore(ImageLoader())
    for index, image in enumerate(iterate_images(inputs)):
        yield Path(image) if is_path(image) else store.add_image(image, index)
