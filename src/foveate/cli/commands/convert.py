"""`foveate convert`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options as opt


def convert_dataset(
    data: opt.Data,
    format: Annotated[str, Option(metavar="coco|yolo|voc|csv", help="The format to write.")],
    out: Annotated[
        Path,
        Option(help="A directory, for labels and images, or a .json or .csv file, for labels."),
    ],
    overwrite: opt.Overwrite = False,
    images: opt.Images = None,
    image_column: opt.ImageColumn = None,
    label_columns: opt.LabelColumns = None,
    separator: opt.Separator = None,
    group_by: opt.GroupBy = None,
) -> None:
    """Convert a dataset's labels to another format."""
    from foveate.data import conversion

    conversion.convert(
        data,
        format,
        out,
        overwrite=overwrite,
        images=images,
        image_column=image_column,
        label_columns=label_columns,
        separator=separator,
        group_by=group_by,
    )
