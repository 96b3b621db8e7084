"""From labeled images to examples: whole images with one class each, or boxes."""

import hashlib
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.console import format_items, logger
from foveate.data.checks.boxes import align_boxes_to_images, find_box_problems, is_outside_image
from foveate.data.dataset import BoxXYXY, Dataset, Sample
from foveate.data.duplicates import merge_duplicates
from foveate.data.image_scan import get_readable_digests
from foveate.errors import FoveateError

_MAX_MULTI_LABEL_FRACTION = 0.2


class Example(NamedTuple):
    """A labeled image, or a `box` in an image. Examples of one `group` are held out together."""

    path: Path
    box: BoxXYXY | None
    class_name: str
    group: str | Path
    file_digest: str

    @property
    def digest(self) -> str:
        """A hash of the image file's contents and of `box`."""
        if self.box is None:
            return self.file_digest
        return hashlib.sha256(f"{self.file_digest}{[*map(float, self.box)]}".encode()).hexdigest()


def read_examples(dataset: Dataset) -> list[Example]:
    """Check `dataset`, and return its examples."""
    for problem in find_box_problems(dataset):
        logger.warning(str(problem))
    return list_examples(dataset, get_readable_digests(dataset))


def list_examples(dataset: Dataset, digests: Mapping[Path, str]) -> list[Example]:
    dataset = merge_duplicates(dataset, digests)
    has_boxes = any(sample.boxes for sample in dataset.samples)
    examples = [
        Example(sample.path, box, name, sample.group or sample.path, digests[sample.path])
        for sample, box, name in (_list_boxes if has_boxes else _list_whole_images)(dataset)
    ]
    if not examples:
        remedy = "Pass readable images, each with a class or with labeled boxes"
        raise FoveateError(dataset.source, "has no example of any class", remedy)
    if has_boxes:
        logger.info(f"Each of {len(examples)} boxes is an example.")
    return examples


def list_classes(examples: Sequence[Example], class_order: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the classes of `examples`: first those in `class_order`, then the others sorted."""
    present_classes = {example.class_name for example in examples}
    ordered_classes = dict.fromkeys([*class_order, *sorted(present_classes)])
    return tuple(name for name in ordered_classes if name in present_classes)


def count_examples_by_class(examples: Sequence[Example]) -> Counter[str]:
    return Counter(example.class_name for example in examples)


def encode_labels(examples: Sequence[Example], classes: Sequence[str]) -> Tensor:
    indices = {name: index for index, name in enumerate(classes)}
    return torch.tensor([indices[example.class_name] for example in examples], dtype=torch.long)


def interleave_indices_by_class(examples: Sequence[Example]) -> list[int]:
    """Return shuffled indices, round-robin over the classes, so that any prefix is balanced."""
    counts: Counter[str] = Counter()
    round_by_index = {}
    for index in random.Random(0).sample(range(len(examples)), len(examples)):
        round_by_index[index] = counts[examples[index].class_name]
        counts[examples[index].class_name] += 1
    return sorted(round_by_index, key=round_by_index.__getitem__)


def interleave_examples(examples: Sequence[Example]) -> list[Example]:
    return [examples[index] for index in interleave_indices_by_class(examples)]


def _list_boxes(dataset: Dataset) -> Sequence[tuple[Sample, BoxXYXY | None, str]]:
    if file_names := [sample.path.name for sample in dataset.samples if sample.boxes is None]:
        logger.warning(f"Skipping images with a label that has no box: {format_items(file_names)}.")
    dataset_with_boxes = dataset.with_samples(sample for sample in dataset.samples if sample.boxes)
    return [
        (sample, box.xyxy, box.class_name)
        for sample in align_boxes_to_images(dataset_with_boxes).samples
        for box in sample.boxes or ()
        if sample.size and not (box.crowd or box.difficult or is_outside_image(box, sample.size))
    ]


def _list_whole_images(dataset: Dataset) -> Sequence[tuple[Sample, BoxXYXY | None, str]]:
    file_names = [sample.path.name for sample in dataset.samples if len(sample.tags) > 1]
    if len(file_names) > max(1, _MAX_MULTI_LABEL_FRACTION * len(dataset)):
        cause = f"has {len(file_names)} images with several classes ({format_items(file_names, 3)})"
        remedy = "Use one class per image, or the tag task. If names were split, pass --separator"
        raise FoveateError(dataset.source, cause, remedy)
    if file_names:
        logger.warning(
            f"Skipping {len(file_names)} images with several classes: {format_items(file_names)}."
        )
    if file_names := [sample.path.name for sample in dataset.samples if not sample.tags]:
        logger.warning(
            f"Skipping {len(file_names)} images with no class: {format_items(file_names)}."
        )
    return [(sample, None, min(sample.tags)) for sample in dataset.samples if len(sample.tags) == 1]
