"""Mapping a detector's class ids to the model's classes, without ground truth."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveate.console import format_items, logger
from foveate.data.candidates.coco import read_category_ids
from foveate.data.candidates.table import CandidateTable
from foveate.data.dataset import ClassIdMap
from foveate.errors import FoveateError

_MIN_IDS_TO_DETECT_OFFSET = 5


def resolve_class_names(
    table: CandidateTable, training_id_map: ClassIdMap, classes: Sequence[str]
) -> dict[int, str]:
    """Return class names by id: from `table` if any is in `classes`, else `training_id_map`."""
    class_by_casefold = {name.casefold(): name for name in classes}
    names = {
        i: class_by_casefold.get(name.casefold(), name) for i, name in table.class_names.items()
    }
    used_ids: list[int] = np.unique(table.labels).tolist()
    if set(names.values()).isdisjoint(classes):
        names = dict(training_id_map.names)
        _check_id_offset(table, set(used_ids), training_id_map)
    if known_id_labels := [f"{i} = {names[i]}" for i in used_ids if names.get(i) in classes]:
        logger.info(f"Classes: {format_items(known_id_labels, 100)}.")
    if ids_text := format_items([i for i in used_ids if names.get(i) not in classes]):
        logger.warning(
            f"These class ids were not in training, and share a generic embedding: {ids_text}."
        )
    return names


def create_label_table(names: Mapping[int, str], classes: Sequence[str]) -> Tensor:
    """Return the ids that name one of `classes` and their indices in it, as [2, K]."""
    indices = {name: index for index, name in enumerate(classes)}
    pairs = [(class_id, indices[name]) for class_id, name in names.items() if name in indices]
    return torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T


def map_class_ids(class_ids: Tensor, label_table: Tensor, class_count: int) -> Tensor:
    """Return each id's label. Unknown ids get distinct labels from `class_count` up."""
    unique_ids, inverse = class_ids.unique(return_inverse=True)
    labels = ((unique_ids.unsqueeze(1) == label_table[0]) * (label_table[1] + 1)).sum(1) - 1
    return labels.where(labels >= 0, class_count + torch.arange(unique_ids.shape[0]))[inverse]


def map_to_category_ids(
    class_ids: NDArray[np.int64], names: Mapping[int, str], coco_path: Path
) -> NDArray[np.int64]:
    """Return the category ids that the COCO file gives these classes, if it names any of them."""
    unique_ids, inverse = np.unique(class_ids, return_inverse=True)
    used_names = [names.get(i, str(i)) for i in unique_ids.tolist()]
    id_by_name = read_category_ids(coco_path, used_names)
    return np.array([id_by_name[name] for name in used_names])[inverse] if id_by_name else class_ids


def _check_id_offset(
    table: CandidateTable, used_ids: set[int], training_id_map: ClassIdMap
) -> None:
    """Raise if `used_ids` look shifted by one: YOLO ids start at 0, and COCO ids often at 1."""
    training_ids = training_id_map.names.keys()
    if len(training_ids) < 2 or not used_ids:
        return
    fits_with_offset = any({i + offset for i in used_ids} <= training_ids for offset in (-1, 1))
    has_enough_ids = len(used_ids) >= min(_MIN_IDS_TO_DETECT_OFFSET, len(training_ids))
    is_mismatch = not used_ids <= training_ids and has_enough_ids
    if fits_with_offset and (is_mismatch or table.is_yolo != training_id_map.from_yolo):
        cause = (
            f"has the class ids {min(used_ids)} to {max(used_ids)}, which may be off by one "
            f"from the {min(training_ids)} to {max(training_ids)} of training"
        )
        remedy = "Name the classes, in a classes.txt or in the categories of a full COCO file"
        raise FoveateError(table.source, cause, remedy)
