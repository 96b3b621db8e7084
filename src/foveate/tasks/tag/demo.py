"""The tagger's demo."""

from pathlib import Path

from foveate.tasks.demo import DemoData, write_splits


def write_demo(directory: Path) -> DemoData:
    """Write the demo's data. Its boxes serve only the pointing metric, not training."""
    return DemoData(*write_splits(directory, 96, object_counts=(0, 1, 1, 2, 2, 3)))
