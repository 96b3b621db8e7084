"""Converting the arguments of `train`, `evaluate` and `predict` to data sets and image sources."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from foveate.console import format_items, logger
from foveate.data.candidates.join import join_candidates
from foveate.data.candidates.read import read_candidates
from foveate.data.dataset import ClassIdMap, Dataset
from foveate.data.file_search import find_input_images
from foveate.data.image import ImageSource
from foveate.data.memory.images import (
    copy_images,
    is_batch,
    is_data_frame,
    is_in_memory_image,
    is_labeled_pair,
    is_path,
    iterate_items,
)
from foveate.data.read import LabeledData, open_dataset
from foveate.data.readers.tables.table import is_image_column_name
from foveate.data.splits import (
    select_evaluation_split,
    select_training_splits,
    select_validation_split,
)
from foveate.data.video.frames import is_video
from foveate.errors import FoveateError

StrPath = str | PathLike[str]
ImageInputs = ImageSource | Iterable[Any]
"""An image, a directory, a batch, a DataFrame, or an iterable of images or of labeled pairs."""


class TrainingSplits(NamedTuple):
    """The whole `dataset`, its training samples, and the validation data that the user gave."""

    dataset: Dataset
    training: Dataset
    validation: Dataset | None


def load_training_splits(
    data: LabeledData,
    val: LabeledData | None,
    split: str | None,
    candidates: StrPath | None,
    group_by: str,
    **read_options: Any,
) -> TrainingSplits:
    read_options |= {"labels_only": candidates is not None}
    dataset = open_dataset(data, group_by=group_by, **read_options)
    training, validation = select_training_splits(dataset, split)
    if val is not None:
        validation = _open_with_optional_groups(
            partial(open_dataset, **read_options), val, group_by
        )
        validation = select_validation_split(validation, training)
    if candidates is not None:
        splits = [training, validation] if validation else [training]
        training, *validation_splits = _attach_candidates(candidates, splits, dataset)
        validation = validation_splits[0] if validation_splits else None
    return TrainingSplits(dataset, training, validation)


def load_evaluation_split(
    data: LabeledData,
    class_id_map: ClassIdMap | None = None,
    default_group_by: str = "",
    *,
    split: str | None = None,
    candidates: StrPath | None = None,
    group_by: str | None = None,
    **read_options: Any,
) -> tuple[Dataset, str]:
    """Return the split, and its name for a report. A `class_id_map` requires `candidates`."""
    check_candidates_argument("this model", class_id_map is not None, candidates, data)
    read_dataset = partial(open_dataset, **read_options, labels_only=candidates is not None)
    if group_by:
        dataset = read_dataset(data=data, group_by=group_by)
    else:
        dataset = _open_with_optional_groups(read_dataset, data, default_group_by)
    subset, split_name = select_evaluation_split(dataset, split)
    logger.info(
        f"Evaluating {len(subset)} images" + (f" of the {split_name} split." if split_name else ".")
    )
    if candidates is not None:
        [subset] = _attach_candidates(candidates, [subset], dataset, class_id_map)
    return subset, dataset.source.absolute().name + (f", split {split_name}" if split_name else "")


def check_candidates_argument(
    subject: str, is_required: bool, candidates: StrPath | None, data: object = None
) -> None:
    has_candidates = isinstance(data, Dataset) and data.class_id_map
    if is_required and candidates is None and not has_candidates:
        remedy = "Pass --candidates with a COCO results file or a directory of YOLO text files"
        raise FoveateError(subject, "needs a detector's raw boxes", remedy)
    if candidates is not None and not is_required:
        raise FoveateError(subject, "takes no candidates", "Omit --candidates")


def is_single_image(inputs: object) -> bool:
    """Return whether `inputs` is one image, not a directory, video, batch or iterable."""
    if isinstance(inputs, str | PathLike):
        return not (Path(inputs).is_dir() or is_video(inputs))
    return is_in_memory_image(inputs) and not is_batch(inputs)


def iterate_images(inputs: ImageInputs) -> Iterator[ImageSource]:
    """Yield every image of one source or of many, including those in directories and batches."""
    for source in _iterate_sources(inputs):
        if not isinstance(source, str | PathLike):
            yield from copy_images(source)
        elif not Path(source).is_dir():
            yield source
        elif paths := find_input_images(Path(source)):
            yield from paths
        else:
            remedy = "Pass an image, or a directory of images"
            raise FoveateError(Path(source), "contains no images", remedy)


def list_image_paths(inputs: ImageInputs) -> list[Path]:
    """Return the distinct image files of `inputs`, which must be existing files or directories."""
    paths: dict[Path, None] = {}
    for source in _iterate_sources(inputs):
        if not is_path(source):
            remedy = "Save the image, and pass its path"
            raise FoveateError(type(source).__name__, "is not a file or a directory", remedy)
        if not Path(source).exists():
            raise FoveateError(source, "no such file or directory", "Check the path")
        if is_video(source) and Path(source).is_file():
            remedy = (
                "Extract its frames with `foveate predict MODEL VIDEO --frame-stride 30 "
                "--format coco --out frames`, and pass frames/images"
            )
            raise FoveateError(source, "is a video, not an image file", remedy)
        images = iterate_images(source)
        paths |= dict.fromkeys(x if isinstance(x, Path) else Path(str(x)) for x in images)
    if not paths:
        raise FoveateError("INPUT", "is empty", "Pass an image, or a directory of images")
    return list(paths)


def _iterate_sources(inputs: Any) -> Iterable[Any]:
    """Return the items of `inputs`, without the labels of a DataFrame or of pairs."""
    if isinstance(inputs, str | PathLike) or is_in_memory_image(inputs):
        return [inputs]
    if is_data_frame(inputs):
        return _get_image_column(inputs)
    return (item[0] if is_labeled_pair(item) else item for item in iterate_items(inputs))


def _get_image_column(frame: Any) -> Iterable[Any]:
    columns = [column for column in frame.columns if is_image_column_name(str(column))]
    if len(columns := columns or list(frame.columns)) != 1:
        cause = f"its image column is ambiguous (candidates: {format_items([*map(str, columns)])})"
        subject = f"DataFrame of shape {frame.shape}"
        raise FoveateError(subject, cause, "Pass that column alone, as in frame['image']")
    return frame[columns[0]]


def _open_with_optional_groups(
    read_dataset: Callable[..., Dataset], data: LabeledData, group_by: str
) -> Dataset:
    """Read with `group_by`, or without if that fails: validation and test data need no groups."""
    if isinstance(data, Iterator):  # It can be read only once.
        data = read_dataset(data)
    try:
        return read_dataset(data, group_by=group_by)
    except FoveateError as error:
        if not group_by:
            raise
        dataset = read_dataset(data)
        logger.info(f"  Not grouped: the data set {error.cause}.")
        return dataset


def _attach_candidates(
    candidates: StrPath,
    splits: Sequence[Dataset],
    dataset: Dataset,
    class_id_map: ClassIdMap | None = None,
) -> list[Dataset]:
    candidate_table = read_candidates(Path(candidates))
    logger.info(
        f"{candidates}: {candidate_table.format}, {len(candidate_table.scores)} candidates."
    )
    joined_splits, diagnostics = join_candidates(candidate_table, splits, dataset, class_id_map)
    for diagnostic in diagnostics:
        logger.info(f"  {diagnostic}")
    return joined_splits
