"""The label writers. To add a format, write a module with `write_directory` and list it here."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from foveate.data.dataset import Dataset
from foveate.data.writers import coco, table, voc, yolo
from foveate.data.writers.data_loss import DataLossCounts

WriteFunction = Callable[[Dataset, Path, DataLossCounts], None]
"""Writes a data set to a path and updates the loss counts. Sizes are after EXIF orientation."""


@dataclass(frozen=True)
class Writer:
    """The functions that write one label format.

    Attributes:
        write_directory: Fills an empty directory with the labels and copies of the images.
        write_file: Writes one label file that refers to the original images, or is None if the
            format has no such file. The path must be absolute, without symlinked directories.
        file_suffix: The suffix of an output path that selects `write_file`.
        supports_tags: Whether image-level labels are stored without a box or an image size.
    """

    write_directory: WriteFunction
    write_file: WriteFunction | None = None
    file_suffix: str | None = None
    supports_tags: bool = False


WRITERS = {
    "coco": Writer(coco.write_directory, coco.write_file, ".json"),
    "yolo": Writer(yolo.write_directory),
    "voc": Writer(voc.write_directory),
    "csv": Writer(table.write_directory, table.write_file, ".csv", supports_tags=True),
}
