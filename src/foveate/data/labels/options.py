"""The user's overrides of what the readers infer."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading labels. The readers infer each field that is None.

    Attributes:
        images: The image directory.
        image_column: The table column that contains the image names.
        label_columns: The table columns that contain tags, as lists or as 0/1 flags.
        separator: The delimiter between the tags in one cell.
        group_column: The table column whose value becomes each sample's `group`.
    """

    images: Path | None = None
    image_column: str | None = None
    label_columns: tuple[str, ...] | None = None
    separator: str | None = None
    group_column: str | None = None
