"""CSV: a row per box or, if the data set has no boxes, a row per image."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from foveate.data.dataset import Dataset, Sample
from foveate.data.readers.tables.column_selection import is_label_column_name
from foveate.data.readers.tables.placeholders import is_placeholder
from foveate.data.readers.tables.review_table import escape_formula
from foveate.data.split_names import TRAIN, normalize_split_name, search_split_name
from foveate.data.writers.annotations import (
    drop_unknown_tags,
    get_boxless_tags,
    get_image_size,
    round_coordinate,
)
from foveate.data.writers.data_loss import (
    DataLoss,
    DataLossCounts,
    count_class_list_losses,
    count_image_ids,
)
from foveate.data.writers.images import assign_file_names, copy_image_files, get_relative_paths
from foveate.data.writers.splits import select_primary_split
from foveate.files import create_csv_writer

_BOX_COLUMNS = ("class", "xmin", "ymin", "xmax", "ymax", "difficult", "iscrowd")
# The columns of this writer and of a review table, and any name that contains a delimiter.
_RESERVED_COLUMN_NAME = re.compile(r"(?i)image|split|group|uncertain|score:.*|.*[;|].*")
# A name that starts like a formula or a list, or a name such as 1.0 that would be read as 1.
_AMBIGUOUS_NAME = re.compile(r"\W|\d+\.0+$")

_Row = list[str | int]


def write_file(dataset: Dataset, path: Path, losses: DataLossCounts) -> None:
    dataset = _prepare_dataset(dataset, losses)
    _write_table(dataset, get_relative_paths(dataset.paths, path.parent), path, losses)


def write_directory(dataset: Dataset, directory: Path, losses: DataLossCounts) -> None:
    dataset = _prepare_dataset(dataset, losses)
    image_paths = [f"images/{name}" for name in assign_file_names(dataset.paths, losses)]
    _write_table(dataset, image_paths, directory / "labels.csv", losses)
    copy_image_files(dataset.paths, [directory / path for path in image_paths])


def _prepare_dataset(dataset: Dataset, losses: DataLossCounts) -> Dataset:
    return dataset if _uses_class_columns(dataset) else drop_unknown_tags(dataset, losses)


def _uses_class_columns(dataset: Dataset) -> bool:
    """Whether a 0/1 column per class is needed for unknown tags or unused classes, and possible."""
    if any(sample.boxes for sample in dataset.samples):
        return False
    if not all(map(_is_valid_column_name, dataset.classes)):
        return False
    unused_classes = set(dataset.classes).difference(*(sample.tags for sample in dataset.samples))
    return bool(unused_classes) or any(sample.unknown_tags for sample in dataset.samples)


def _is_valid_column_name(name: str) -> bool:
    """Whether a 0/1 column with this class name is read back as that class."""
    if _RESERVED_COLUMN_NAME.fullmatch(name) or is_label_column_name(name) or is_placeholder(name):
        return False
    # A column named train is read as a class, not a split, if there are other class columns.
    return escape_formula(name) == name and (
        name == TRAIN or not search_split_name(normalize_split_name(name))
    )


def _write_table(
    dataset: Dataset, image_paths: list[str], path: Path, losses: DataLossCounts
) -> None:
    samples = dataset.samples
    has_boxes = any(sample.boxes for sample in samples)
    has_groups = any(sample.group is not None for sample in samples)
    class_columns = dataset.classes if _uses_class_columns(dataset) else ()
    # Without JSON, a labels column of a class named 1 or yes would be read as another 0/1 column.
    uses_json = bool(class_columns) or any(_needs_json(name, "|;, ") for name in dataset.classes)

    classes = {box.class_name for sample in samples for box in sample.boxes or ()}
    classes.update(class_columns, *(sample.tags for sample in samples))
    losses.update(count_class_list_losses(dataset, classes))
    losses[DataLoss.SPLITS] += sum(len(sample.splits) > 1 for sample in samples)
    losses[DataLoss.IMAGE_IDS] += count_image_ids(samples)

    header = ["image", "split", *["group"] * has_groups]
    header += ["image_width", "image_height", *_BOX_COLUMNS] if has_boxes else ["labels"]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = create_csv_writer(file)
        writer.writerow([*header, *class_columns])
        for sample, image_path in zip(samples, image_paths, strict=True):
            cells = [image_path, escape_formula(select_primary_split(sample.splits) or "")]
            cells += [escape_formula(sample.group or "")] * has_groups
            if has_boxes:
                size = get_image_size(sample)
                writer.writerows([*cells, *size, *row] for row in _format_box_rows(sample))
            else:
                writer.writerow([*cells, *_format_tag_row(sample, class_columns, uses_json)])


def _format_tag_row(sample: Sample, class_columns: Sequence[str], uses_json: bool) -> _Row:
    tags = sorted(sample.tags)
    return [
        json.dumps(tags, ensure_ascii=False) if uses_json else "|".join(tags),
        *(
            "" if name in sample.unknown_tags else int(name in sample.tags)
            for name in class_columns
        ),
    ]


def _format_box_rows(sample: Sample) -> Iterator[_Row]:
    """Yield a row per box, a row without coordinates per boxless tag, or one empty row."""
    padding = [""] * (len(_BOX_COLUMNS) - 1)
    for box in sample.boxes or ():
        corners = map(_format_coordinate, box.xyxy)
        yield [_format_class(box.class_name), *corners, int(box.difficult), int(box.crowd)]
    for name in get_boxless_tags(sample):
        yield [_format_class(name), *padding]
    if not sample.boxes and not sample.tags:
        yield ["", *padding]


def _format_class(name: str) -> str:
    return json.dumps([name], ensure_ascii=False) if _needs_json(name, separators="|") else name


def _needs_json(name: str, separators: str) -> bool:
    """Whether a class name could be misread outside a JSON list, whose strings are literal."""
    has_separator = any(separator in name for separator in separators)
    return has_separator or is_placeholder(name) or bool(_AMBIGUOUS_NAME.match(name))


def _format_coordinate(value: float) -> str:
    text = str(round_coordinate(value))
    # With exactly three decimals, the point could be a thousands separator.
    return f"{text}0" if text[-4:-3] == "." else text
