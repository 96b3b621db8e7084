"""Writing a model's evaluation as one self-contained HTML file."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from foveate.console import logger
from foveate.data.labels.text import read_leading_bytes
from foveate.engine.error_analysis import ConfusionMatrix, ErrorAnalysis, PredictionCase
from foveate.engine.model import Model
from foveate.errors import FoveateError
from foveate.files import check_replaceable, check_writable, replace_atomically
from foveate.metrics.agreement import AgreementEvaluation, rename_to_agreement
from foveate.reporting import charts
from foveate.tables import Evaluation, Table, format_headings
from foveate.visualization.image_result import encode_data_url

_REPORT_SIGNATURE = b"<!doctype html><!--foveate-->"
# Above this confidence, the label is as likely to be wrong as the prediction.
_LABEL_ERROR_CONFIDENCE = 0.8
_GALLERY_SIZE, _MAX_LABEL_ERRORS = 16, 100


class Gallery(NamedTuple):
    title: str
    description: str
    cases: Sequence[PredictionCase]


def check_report_path(
    path: Path, overwrite: bool = False, input_paths: Iterable[Path] = ()
) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise FoveateError(path, "is not an HTML file path", "Pass a file name that ends in .html")
    check_replaceable([path], overwrite, input_paths)
    check_writable(path, path.parent, "--report")


def is_report(path: Path) -> bool:
    return path.is_file() and read_leading_bytes(path).startswith(_REPORT_SIGNATURE)


def write_report(
    path: Path,
    data_description: str,
    model: Model,
    evaluation: Evaluation | None,
    error_analysis: ErrorAnalysis | None,
    thresholds: Mapping[str, float],
) -> None:
    """Write the report to `path`. If `evaluation` is None, it has only the training curves."""
    context: dict[str, object] = {
        "description": data_description,
        "training_plots": charts.plot_training_history(model.history),
    }
    if evaluation and error_analysis:
        context |= _create_metrics_context(evaluation, error_analysis)
        context |= _create_gallery_context(*error_analysis.list_cases(thresholds))
    from jinja2 import Environment, PackageLoader, StrictUndefined  # Prediction does not need it.

    environment = Environment(
        loader=PackageLoader("foveate.reporting", ""), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["encode_data_url"] = encode_data_url
    html_text = environment.get_template("report.html").render(context, title=path.stem)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(html_text.encode(errors="backslashreplace"))
    logger.info(f"Wrote the report {path}.")


def _create_metrics_context(
    evaluation: Evaluation, error_analysis: ErrorAnalysis
) -> dict[str, object]:
    metrics = evaluation.headline()
    baseline_name, baseline_metrics = error_analysis.evaluate_baseline()
    if isinstance(evaluation, AgreementEvaluation):
        baseline_metrics = rename_to_agreement(baseline_metrics)
    chart = error_analysis.compute_chart()
    rows: list[list[Any]] = [
        ["this model", *metrics.values()],
        [baseline_name, *map(baseline_metrics.get, metrics)],
    ]
    tables = {
        table.title: table for table in (*error_analysis.create_tables(), *evaluation.tables())
    }
    title = f"On {error_analysis.size_description}, in percent"
    context: dict[str, object] = {
        "headline": Table(title, format_headings(["", *metrics]), rows),
        "legend": error_analysis.legend,
        "tables": tables.values(),
    }
    if isinstance(chart, ConfusionMatrix):
        return context | {"confusion": charts.plot_confusion_matrix(chart)}
    return context | {"precision_recall_plots": charts.plot_precision_recall(chart)}


def _create_gallery_context(
    incorrect_cases: Sequence[PredictionCase], correct_cases: Sequence[PredictionCase]
) -> dict[str, object]:
    confident_errors = (
        case for case in incorrect_cases if case.confidence >= _LABEL_ERROR_CONFIDENCE
    )
    label_errors = _interleave_cases(confident_errors, attrgetter("error_type"))
    gallery_label_errors = label_errors[:_GALLERY_SIZE]
    other_errors = (case for case in incorrect_cases if case not in gallery_label_errors)
    directories = [str(case.path.absolute().parent) for case in (*incorrect_cases, *correct_cases)]
    root_directory = Path(os.path.commonpath(directories)).parent if directories else Path()
    return {
        "label_errors": Gallery(
            "Likeliest label errors",
            "Confident predictions that contradict the ground truth.",
            gallery_label_errors,
        ),
        "more_label_errors": label_errors[_GALLERY_SIZE:_MAX_LABEL_ERRORS],
        "galleries": [
            Gallery(
                "Incorrect predictions",
                "The most confident of the remaining errors.",
                _select_diverse_cases(other_errors),
            ),
            Gallery(
                "Correct predictions",
                "The most confident predictions that match the ground truth.",
                _select_diverse_cases(correct_cases),
            ),
        ],
        "get_relative_path": lambda case: (
            case.path.absolute().relative_to(root_directory).as_posix()
        ),
    }


def _interleave_cases(
    cases: Iterable[PredictionCase], get_group: Callable[[PredictionCase], str]
) -> list[PredictionCase]:
    """Return `cases` in round-robin order of their groups, by descending confidence in each."""
    group_counts: Counter[str] = Counter()
    ranked_cases = []
    for case in sorted(cases, key=lambda case: -case.confidence):
        group_counts[get_group(case)] += 1
        ranked_cases.append((group_counts[get_group(case)], case))
    return [case for _, case in sorted(ranked_cases, key=lambda pair: pair[0])]


def _select_diverse_cases(cases: Iterable[PredictionCase]) -> list[PredictionCase]:
    """Return up to `_GALLERY_SIZE` cases, alternating between classes, at most one per image."""
    cases_by_path: dict[Path, PredictionCase] = {}
    for case in _interleave_cases(cases, attrgetter("class_name")):
        cases_by_path.setdefault(case.path, case)
    return list(cases_by_path.values())[:_GALLERY_SIZE]
