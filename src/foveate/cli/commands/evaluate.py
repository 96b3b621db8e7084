"""`foveate eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from foveate.cli import options as opt
from foveate.cli.distributed import join_process_group
from foveate.cli.models import apply_tiling, limit_glimpses, load_model, require_classifier
from foveate.cli.printing import print_metrics
from foveate.errors import FoveateError


def evaluate_model(
    context: typer.Context,
    model: opt.ModelDirectory,
    data: opt.Data,
    split: Annotated[str | None, Option(help="By default test, else val, else all.")] = None,
    images: opt.Images = None,
    candidates: opt.Candidates = None,
    image_column: opt.ImageColumn = None,
    label_columns: opt.LabelColumns = None,
    separator: opt.Separator = None,
    group_by: opt.GroupBy = None,
    json: opt.Json = False,
    report: Annotated[Path | None, Option(help="Also write an HTML report to this file.")] = None,
    way: Annotated[int | None, Option(help="Evaluate few-shot episodes of N classes (5).")] = None,
    shot: Annotated[int | None, Option(help="Support images per class in an episode (1).")] = None,
    episodes: Annotated[int | None, Option(help="The number of episodes (600).")] = None,
    seed: Annotated[int | None, Option(help="The random seed of the episodes (0).")] = None,
    against: Annotated[Path | None, Option(help="A model to compare on the same episodes.")] = None,
    tile: opt.Tile = None,
    max_glimpses: opt.MaxGlimpses = None,
    threshold: opt.Threshold = None,
    target_recall: opt.TargetRecall = None,
    target_precision: opt.TargetPrecision = None,
    device: opt.Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the --report file.")] = False,
) -> None:
    """Evaluate a model on labeled images."""
    from foveate import api

    join_process_group(context, device)
    loaded_model = load_model(model, device, threshold, target_recall, target_precision)
    loaded_model = apply_tiling(limit_glimpses(loaded_model, model, max_glimpses), model, tile)
    data_options: dict[str, Any] = {"split": split, "images": images, "image_column": image_column}
    data_options |= {"label_columns": label_columns, "separator": separator}
    other_model = against and api.load(against, device=device)
    episode_options = {"way": way, "shot": shot, "episodes": episodes, "seed": seed}
    episode_options = _drop_none_values(episode_options | {"against": other_model})
    if episode_options:
        incompatible_flags = {"--group-by": group_by, "--report": report, "--threshold": threshold}
        if flag := next(iter(_drop_none_values(incompatible_flags)), None):
            remedy = f"Remove {flag}, or the episode flags"
            raise FoveateError(flag, "does not apply to episodes", remedy)
        classifier = require_classifier(loaded_model, model, f"--{next(iter(episode_options))}")
        evaluation = classifier.evaluate_episodes(data, **episode_options, **data_options)
    else:
        data_options |= {"threshold": threshold, "candidates": candidates, "group_by": group_by}
        evaluation = (
            api.report(loaded_model, data, report, overwrite=overwrite, **data_options)
            if report
            else loaded_model.evaluate(data, **data_options)
        )
    print_metrics(evaluation, as_json=json)


def _drop_none_values(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
