"""The detector's demo."""

from pathlib import Path

from foveate.tasks.demo import DemoData, write_splits


def write_demo(directory: Path) -> DemoData:
    settings = {"training.epochs": 4, "refit_epochs": 0, "proposals.count": 32}
    options = {"preset": "fast", "size": 192, "settings": settings}
    return DemoData(*write_splits(directory, 112), options)
