"""The label format registry. A reader is a module with `find_files` and `read_files`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from foveate.data.dataset import Dataset
from foveate.data.labels.source import LabelSource
from foveate.data.readers import (
    class_directories,
    coco,
    createml,
    cvat,
    file_names,
    imagefolder,
    label_studio,
    labelme,
    labelme_xml,
    via,
    voc,
    xmp,
    yolo,
)
from foveate.data.readers.tables import box_table, tag_table


@dataclass(frozen=True)
class LabelFormat:
    """A label format and its reader functions.

    Attributes:
        description: The format's name in the error for an unrecognized source.
        find_files: Returns the source's label files, or [] if the source has another format.
        read_files: Parses the label files. Sample paths may be duplicated, or may not exist.
        is_table: Whether the format has columns, one of which can set `Sample.group`.
        is_per_image: Whether the format can have one label file per image, and so can be mixed
            with other per-image formats.
        has_reserved_classes: Whether `_background_` and `__ignore__` have LabelMe's meaning.
    """

    description: str
    find_files: Callable[[LabelSource], list[Path]]
    read_files: Callable[[LabelSource, list[Path]], Dataset]
    is_table: bool = False
    is_per_image: bool = False
    has_reserved_classes: bool = True


# The first format that finds files is used, so the least specific formats come last.
FORMATS = (
    LabelFormat("COCO JSON", coco.find_files, coco.read_files),
    LabelFormat("a LabelMe XML directory", labelme_xml.find_files, labelme_xml.read_files),
    LabelFormat("a Pascal VOC directory", voc.find_files, voc.read_files, is_per_image=True),
    LabelFormat(
        "a YOLO directory or its data.yaml", yolo.find_files, yolo.read_files, is_per_image=True
    ),
    LabelFormat("CVAT XML", cvat.find_files, cvat.read_files),
    LabelFormat("CreateML JSON", createml.find_files, createml.read_files, is_per_image=True),
    LabelFormat("Label Studio JSON", label_studio.find_files, label_studio.read_files),
    LabelFormat(
        "a LabelMe JSON directory", labelme.find_files, labelme.read_files, is_per_image=True
    ),
    LabelFormat("VIA JSON", via.find_files, via.read_files),
    LabelFormat("VIA CSV", via.find_table_files, via.read_table_files),
    LabelFormat(
        "Label Studio CSV",
        label_studio.find_table_files,
        label_studio.read_table_files,
        is_table=True,
    ),
    LabelFormat(
        "a Hugging Face imagefolder", imagefolder.find_files, imagefolder.read_files, is_table=True
    ),
    LabelFormat(
        "a CSV, TSV or Excel table of boxes",
        box_table.find_files,
        box_table.read_files,
        is_table=True,
    ),
    LabelFormat(
        "a CSV, TSV or Excel table of tags",
        tag_table.find_files,
        tag_table.read_files,
        is_table=True,
        has_reserved_classes=False,
    ),
    LabelFormat(
        "Label Studio predictions",
        label_studio.find_prediction_files,
        label_studio.read_prediction_files,
    ),
    LabelFormat(
        "images named by class, such as cat_1.jpg", file_names.find_files, file_names.read_files
    ),
    LabelFormat(
        "a directory with a subdirectory for each class",
        class_directories.find_files,
        class_directories.read_files,
        has_reserved_classes=False,
    ),
    LabelFormat("XMP sidecars", xmp.find_files, xmp.read_files, has_reserved_classes=False),
)
