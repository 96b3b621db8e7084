"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_DATA_PANEL, _THRESHOLD_PANEL = "Reading the data", "Thresholds"

TaskName = Annotated[str, Argument(metavar="TASK", help="tag, classify, detect or dedupe.")]
ModelDirectory = Annotated[
    Path, Argument(metavar="MODEL", help="A model directory, or the bundled model everyday.")
]
Data = Annotated[
    Path,
    Argument(
        metavar="DATA", help="A table, class directories, or labels such as VOC, COCO or YOLO."
    ),
]
Inputs = Annotated[list[Path], Argument(metavar="INPUT...", help="Images or directories.")]
Preset = Annotated[str, Option(help="default, fast, best or paper.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, mps. By default, the fastest.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing --out.")]

Candidates = Annotated[
    Path | None,
    Option(
        help="A detector's raw boxes: COCO results, or a directory of YOLO text files.",
        rich_help_panel=_DATA_PANEL,
    ),
]
Images = Annotated[
    Path | None,
    Option(
        help="The image directory, if it is not found automatically.", rich_help_panel=_DATA_PANEL
    ),
]
ImageColumn = Annotated[
    str | None, Option(help="The table's column of file names.", rich_help_panel=_DATA_PANEL)
]
LabelColumns = Annotated[
    str | None, Option(help="The table's tag columns, as a,b,c.", rich_help_panel=_DATA_PANEL)
]
Separator = Annotated[
    str | None, Option(help="The separator between tags in a cell.", rich_help_panel=_DATA_PANEL)
]
GroupBy = Annotated[
    str | None,
    Option(
        metavar="folder|time|COLUMN",
        help="Keep each group within one split, and report metrics per group.",
        rich_help_panel=_DATA_PANEL,
    ),
]

Tile = Annotated[int | None, Option(help="Detect in every tile of this many pixels.")]
MaxGlimpses = Annotated[
    int | None, Option(min=0, help="Take at most this many glimpses; 0 is the glance alone.")
]
Threshold = Annotated[
    float | None, Option(help="One threshold for every class.", rich_help_panel=_THRESHOLD_PANEL)
]
TargetRecall = Annotated[
    float | None, Option(help="Fit thresholds to this recall.", rich_help_panel=_THRESHOLD_PANEL)
]
TargetPrecision = Annotated[
    float | None, Option(help="Fit thresholds to this precision.", rich_help_panel=_THRESHOLD_PANEL)
]
