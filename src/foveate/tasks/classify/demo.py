"""The classifier's demo."""

import json
from pathlib import Path

from foveate.tasks.demo import DemoData, write_splits


def write_demo(directory: Path) -> DemoData:
    training, test = map(_move_to_class_directories, write_splits(directory, 28, [1]))
    return DemoData(training, test)


def _move_to_class_directories(labels_path: Path) -> Path:
    document, root = json.loads(labels_path.read_text()), labels_path.parent
    for image, annotation in zip(document["images"], document["annotations"], strict=True):
        class_directory = root / document["categories"][annotation["category_id"]]["name"]
        class_directory.mkdir(exist_ok=True)
        (root / image["file_name"]).replace(class_directory / image["file_name"])
    labels_path.unlink()
    return root
