"""`foveate train`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from foveate.cli import options as opt
from foveate.cli.distributed import join_process_group
from foveate.cli.printing import print_metrics
from foveate.console import logger


def train_model(
    context: typer.Context,
    task: opt.TaskName,
    data: opt.Data,
    out: Annotated[Path, Option(help="The model directory to write.")],
    classes: Annotated[
        str | None,
        Option(
            metavar="A,B,C|FILE",
            help="Have SigLIP 2 label the images. Each class is 'name' or 'name: description'.",
        ),
    ] = None,
    unlabeled: Annotated[
        Path | None, Option(help="A directory of further images, for SigLIP 2 to label.")
    ] = None,
    split: Annotated[str | None, Option(help="Train on this split only.")] = None,
    val: Annotated[Path | None, Option(help="The validation dataset.")] = None,
    images: opt.Images = None,
    candidates: opt.Candidates = None,
    image_column: opt.ImageColumn = None,
    label_columns: opt.LabelColumns = None,
    separator: opt.Separator = None,
    group_by: opt.GroupBy = None,
    preset: opt.Preset = "default",
    config: Annotated[
        Path | None, Option(help="A TOML file like the output of `foveate config`.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Override one setting; repeatable."),
    ] = None,
    backbone: Annotated[str | None, Option(help="A pretrained timm network.")] = None,
    size: Annotated[int | None, Option(help="The input image size in pixels.")] = None,
    seed: Annotated[int | None, Option(help="The random seed.")] = None,
    target_recall: opt.TargetRecall = None,
    target_precision: opt.TargetPrecision = None,
    time_limit: Annotated[
        str | None, Option(help="Finish with a usable model within this time, such as 10m.")
    ] = None,
    device: opt.Device = None,
    report: Annotated[
        Path | None, Option(help="The HTML report. By default OUT.report.html, beside the model.")
    ] = None,
    no_report: Annotated[bool, Option("--no-report", help="Write no report.")] = False,
    track: Annotated[
        str | None, Option(help="Log to an accelerate tracker, such as tensorboard.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue an interrupted run.")] = False,
    overwrite: opt.Overwrite = False,
) -> None:
    """Train a model on labeled images, or from class names."""
    from foveate import api
    from foveate.engine.settings import parse_assignments
    from foveate.metrics.agreement import AGREEMENT_NOTE, AgreementEvaluation

    join_process_group(context, device)
    model = api.train(
        task,
        data,
        out=out,
        classes=classes,
        unlabeled=unlabeled,
        split=split,
        val=val,
        images=images,
        candidates=candidates,
        image_column=image_column,
        label_columns=label_columns,
        separator=separator,
        group_by=group_by,
        preset=preset,
        config=config,
        settings=parse_assignments(assignments or []),
        backbone=backbone,
        size=size,
        seed=seed,
        target_recall=target_recall,
        target_precision=target_precision,
        time_limit=time_limit,
        device=device,
        report=None if no_report else report or _get_default_report_path(out),
        track=track,
        resume=resume,
        overwrite=overwrite,
    )
    if evaluation := model.evaluate_validation():
        print("Validation metrics, in percent. These images selected the epoch and thresholds.")
        print(f"{AGREEMENT_NOTE}\n" if isinstance(evaluation, AgreementEvaluation) else "")
        print_metrics(evaluation)


def _get_default_report_path(model_directory: Path) -> Path | None:
    """Return a path outside the shareable `model_directory`, since a report embeds user images."""
    if model_directory.name in ("", ".."):
        model_directory = model_directory.resolve()
    path = Path(f"{model_directory}.report.html")
    if path.parent.exists() and not os.access(path.parent, os.W_OK):
        logger.info(
            f"Skipping the report: {path.parent} is read-only. Pass another path with --report."
        )
        return None
    return path
