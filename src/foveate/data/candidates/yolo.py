"""Reading candidate boxes from YOLO text files: class, cx, cy, width, height, confidence."""

from itertools import accumulate
from pathlib import Path

import numpy as np

from foveate.console import logger
from foveate.data.candidates.table import CandidateTable, ImageRecord, check_candidate_count
from foveate.data.labels.options import ReadOptions
from foveate.data.labels.source import LabelSource
from foveate.data.labels.text import read_bytes
from foveate.data.readers.yolo import MAX_NORMALIZED_COORDINATE
from foveate.data.readers.yolo_layout import YoloLayout, is_class_names_file
from foveate.data.readers.yolo_rows import read_rows
from foveate.errors import FoveateError


def read_yolo_candidates(directory: Path) -> CandidateTable:
    source = LabelSource(directory, ReadOptions())
    files = [file for file in source.find_files(".txt") if not is_class_names_file(file)]
    if not files:
        remedy = "Pass a COCO results file, or a directory with a YOLO text file per image"
        raise FoveateError(directory, "contains no text files of candidates", remedy)
    for line_count in accumulate(read_bytes(file).count(b"\n") for file in files):
        check_candidate_count(directory, line_count)
    class_list = YoloLayout(source).get_class_list(files[0].parent)
    rows, locations, image_indices = [], [], []
    for image_index, file in enumerate(files):
        for location, class_index, values in read_rows(source, file, class_list):
            if len(values) != 5:
                cause = (
                    f"has {len(values)} numbers after the class id, instead of a box and confidence"
                )
                remedy = "Save boxes with their confidence (save_conf=True in Ultralytics)"
                raise FoveateError(location, cause, remedy)
            rows.append((class_index, *values))
            locations.append(location)
            image_indices.append(image_index)
    labels, centers, sizes, scores = np.split(np.array(rows).reshape(-1, 6), [1, 3, 5], axis=1)
    table = CandidateTable(
        source=directory,
        format="YOLO with confidences",
        images=[ImageRecord(file.stem, file.stem) for file in files],
        image_indices=np.array(image_indices, np.int64),
        labels=labels[:, 0].astype(np.int64),
        boxes=np.hstack([centers - sizes / 2, centers + sizes / 2]),
        scores=scores[:, 0],
        format_location=locations.__getitem__,
        class_names=class_list.names,
        is_normalized=True,
    )
    for file, encoding_guess in source.encoding_guesses.values():
        logger.warning(encoding_guess.format_diagnostic(file))
    table.reject_rows(
        (np.abs(centers) > MAX_NORMALIZED_COORDINATE).any(1),
        "has coordinates that are not between 0 and 1",
        "Divide the coordinates by the image's width and height",
    )
    return table
