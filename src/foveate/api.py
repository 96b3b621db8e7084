"""The public functions, and the task registry."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from foveate import distributed
from foveate.console import logger
from foveate.data.class_list import ClassList, parse_class_list
from foveate.data.inputs import (
    ImageInputs,
    StrPath,
    check_candidates_argument,
    iterate_images,
    list_image_paths,
    load_training_splits,
)
from foveate.data.prelabeling import PrelabelOutput, write_prelabels
from foveate.data.read import LabeledData
from foveate.engine.checkpoint import CheckpointStore
from foveate.engine.device import select_device
from foveate.engine.embeddings import FileEmbeddings, check_embeddings_path
from foveate.engine.error_analysis import ErrorAnalysis
from foveate.engine.fingerprint import RunFingerprint
from foveate.engine.model import Model
from foveate.engine.model_io import contains_model, create_corrupt_model_error, read_model
from foveate.engine.selection import SelectedImage, select_images
from foveate.engine.settings import Overrides, read_toml
from foveate.engine.trainer import Trainer
from foveate.errors import FoveateError, get_first_line, import_extra
from foveate.metrics.agreement import AGREEMENT_NOTE, AgreementEvaluation
from foveate.metrics.thresholds import ThresholdTarget, resolve_threshold
from foveate.reporting.html_report import check_report_path, is_report, write_report
from foveate.serving.access import LOOPBACK_ADDRESS, resolve_token
from foveate.serving.limits import RequestLimits
from foveate.tables import Evaluation
from foveate.tasks.protocol import Task
from foveate.tasks.teacher.inputs import load_teacher_inputs
from foveate.tasks.teacher.labeling import add_model_labels

TASKS = {
    "tag": "foveate.tasks.tag:TAG",
    "classify": "foveate.tasks.classify:CLASSIFY",
    "detect": "foveate.tasks.detect:DETECT",
    "dedupe": "foveate.tasks.dedupe:DEDUPE",
}
"""The import path of each `Task`. A task is imported on first use, since some take seconds."""

_BUNDLED_MODELS = {path.name: path for path in Path(__file__).with_name("ready_made").glob("*/")}
_TRAINING_SUBTITLE = "There were too few images to hold out, so any metrics are on training images."
_VALIDATION_SUBTITLE = (
    "On images held out in training. They also selected the epoch and the thresholds, so the "
    "metrics are slightly optimistic."
)


def train(
    task: str,
    data: LabeledData,
    *,
    out: StrPath,
    classes: ClassList | None = None,
    unlabeled: ImageInputs | None = None,
    split: str | None = None,
    val: LabeledData | None = None,
    images: StrPath | None = None,
    candidates: StrPath | None = None,
    image_column: str | None = None,
    label_columns: Sequence[str] | None = None,
    separator: str | None = None,
    group_by: str | None = None,
    preset: str = "default",
    config: StrPath | None = None,
    settings: Overrides | None = None,
    backbone: str | None = None,
    size: int | None = None,
    seed: int | None = None,
    target_recall: float | None = None,
    target_precision: float | None = None,
    time_limit: str | float | None = None,
    device: str | torch.device | None = None,
    report: StrPath | None = None,
    track: Any = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Model:
    """Train a model on `data`, save it in the directory `out`, and return it.

    The arguments are the flags of `foveate train`, with `settings` for `--set`. Settings are
    layered: the preset, the `config` file, `settings`, then `backbone`, `size` and `seed`.
    Under torchrun, the processes train one model together.

    Args:
        classes: Class names, or descriptions by name, with which SigLIP 2 labels the images of
            `unlabeled`, or else those of `data`.
        report: The path of an HTML report to write about the validation images.
        track: The name of one of accelerate's trackers, such as tensorboard, or a tracker.
    """
    task_definition = get_task(task)
    threshold_target = ThresholdTarget(target_recall, target_precision)
    check_candidates_argument(task, task_definition.takes_candidates, candidates, data)
    if not task_definition.supports_target_precision:
        threshold_target.reject_precision_target()
    create_rule = task_definition.create_labeling_rule
    if not create_rule and (classes is not None or unlabeled is not None):
        remedy = "Omit --classes and --unlabeled, or use tag or classify"
        raise FoveateError(task, "cannot be trained from class names", remedy)
    flag_overrides = {
        "teacher.classes": None if classes is None else [*parse_class_list(classes).items()],
        "backbone.name": backbone,
        "backbone.sizes": None if size is None else [size],
        "training.seed": seed,
        "training.group_by": group_by,
    }
    run_settings = task_definition.resolve_settings(
        preset,
        read_toml(Path(config)) if config else {},
        settings or {},
        {name: value for name, value in flag_overrides.items() if value is not None},
    )
    rule, unlabeled_images = create_rule(run_settings) if create_rule else None, None
    read_options: dict[str, Any] = {
        "group_by": run_settings.training.group_by,
        "images": images,
        "image_column": image_column,
        "label_columns": label_columns,
        "separator": separator,
    }
    with Trainer.open_directory(Path(out), device, time_limit, resume, overwrite) as trainer:
        if rule and (rule.settings.classes or unlabeled is not None):
            splits, unlabeled_images = load_teacher_inputs(
                data, unlabeled, [*dict(rule.settings.classes)], val, split, **read_options
            )
            overrides = {"teacher.measures_agreement": not splits.validation}
            run_settings = run_settings.with_overrides(overrides)
        else:
            splits = load_training_splits(data, val, split, candidates, **read_options)
        datasets = splits.training, splits.validation, unlabeled_images
        fingerprint = RunFingerprint.from_inputs(run_settings, *datasets)
        if trainer.is_finished(fingerprint):
            logger.info(f"{out} is already finished." + bool(report) * " For a report, use eval.")
            model = load(out, device=trainer.device)
            has_target = threshold_target != ThresholdTarget()
            return trainer.save(model, threshold_target) if has_target else model
        if report:
            is_continued = resume and contains_model(Path(out)) and is_report(Path(report))
            _check_report_path(report, overwrite or is_continued)
        if rule and unlabeled_images is not None:
            splits = add_model_labels(splits, unlabeled_images, rule, trainer)
        model, error_analysis = trainer.fit(
            task_definition.fit, splits, run_settings, fingerprint, track
        )
        model = trainer.save(model, threshold_target)
        if report:
            is_held_out = error_analysis and error_analysis.is_held_out
            subtitle = _VALIDATION_SUBTITLE if is_held_out else _TRAINING_SUBTITLE
            _write_report(report, subtitle, model, model.evaluate_validation(), error_analysis)
        return model


def report(
    model: Model | StrPath,
    data: LabeledData,
    out: StrPath,
    *,
    overwrite: bool = False,
    **options: Any,
) -> Evaluation:
    """Evaluate `model` on `data`, write an HTML report to `out`, and return the evaluation.

    `model` is a `Model` or its directory. `options` are those of `Model.evaluate`.
    """
    sources, threshold = (data, options.get("candidates")), options.get("threshold")
    _check_report_path(out, overwrite, [Path(x) for x in sources if isinstance(x, str | PathLike)])
    model = model if isinstance(model, Model) else load(model)
    evaluation, error_analysis, split_name = model.evaluate_split(data, **options)
    threshold_text = "" if threshold is None else f", at the threshold {threshold}"
    subtitle = f"Scored on {split_name}{threshold_text}."
    _write_report(out, subtitle, model, evaluation, error_analysis, threshold)
    return evaluation


def select(
    model: Model | StrPath,
    inputs: StrPath | Iterable[StrPath],
    count: int,
    *,
    out: StrPath | None = None,
    format: str = "coco",
    overwrite: bool = False,
) -> list[SelectedImage]:
    """Return the `count` images among the files and directories `inputs` to label next, best first.

    Args:
        out: A directory for copies of these images, with pre-labels in `format`.
    """
    paths, model = list_image_paths(inputs), model if isinstance(model, Model) else load(model)
    if out is not None:
        PrelabelOutput(format, Path(out), overwrite).check_destination(paths, model.classes)
    selection = select_images(model, paths, count)
    if out is not None and selection:
        results = model.predict([selected.image for selected in selection])
        write_prelabels(results, format, out, overwrite=overwrite)
    return selection


def embed(
    model: Model | StrPath,
    inputs: StrPath | Iterable[StrPath],
    *,
    out: StrPath | None = None,
    overwrite: bool = False,
) -> FileEmbeddings:
    """Return the paths and unit embeddings of the readable images in the files and directories.

    Args:
        out: An .npz file to write the same two arrays to.
    """
    paths, model = list_image_paths(inputs), model if isinstance(model, Model) else load(model)
    if out is not None:
        check_embeddings_path(Path(out), overwrite, paths)
    embeddings = FileEmbeddings.from_summaries(model.summarize_files(paths))
    if out is not None:
        embeddings.save(Path(out))
    return embeddings


def load(folder: StrPath, *, device: str | torch.device | None = None) -> Model:
    """Return the model saved in the directory `folder`, or a bundled model such as `everyday`."""
    directory = Path(folder)
    if not (contains_model(directory) or CheckpointStore(directory).paths):
        directory = _BUNDLED_MODELS.get(str(folder), directory)
    saved_model, device = read_model(directory), select_device(device)
    try:
        model = get_task(saved_model.metadata.task).model_type.from_saved_model(saved_model, device)
    except (KeyError, ValueError, RuntimeError) as error:
        detail = f"its metadata does not match its weights ({get_first_line(error)})"
        raise create_corrupt_model_error(directory, detail) from error
    if warning := model.describe_undertraining():
        logger.warning(warning)
    return model


def export(
    model: Model | StrPath,
    out: StrPath,
    *,
    check_on: StrPath | Iterable[StrPath] = (),
    overwrite: bool = False,
) -> float:
    """Write `model`, a `Model` or its directory, to the ONNX file `out`.

    Returns the largest difference between the predictions of the file and of the model, in scores
    or in fractions of the image size.

    Args:
        check_on: Images or directories for that comparison, in addition to the bundled photos.
    """
    from foveate.onnx_export.writer import validate_output_path, write_onnx  # It imports onnx.

    image_paths = [Path(str(source)) for source in iterate_images(check_on)]
    validate_output_path(Path(out), overwrite, image_paths)
    model = model if isinstance(model, Model) else load(model, device="cpu")
    model = model.from_saved_model(model.to_saved_model(), torch.device("cpu"))
    thresholds = [model.thresholds[name] for name in model.classes]
    metadata = {"task": model.task, "classes": model.classes, "thresholds": thresholds}
    wrapper = get_task(model.task).create_export_wrapper(model)
    return write_onnx(wrapper, metadata, Path(out), image_paths)


def serve(
    model: Model | StrPath,
    *,
    host: str = LOOPBACK_ADDRESS,
    port: int = 8000,
    token: str | None = None,
    allow_enroll: bool = False,
    out: StrPath | None = None,
    overwrite: bool = False,
    **limits: Any,
) -> None:
    """Serve `model`, a `Model` or its directory, over HTTP until SIGTERM or Ctrl-C.

    Args:
        token: What clients must send as a bearer token. The default is `FOVEATE_TOKEN`. Any `host`
            but loopback requires one.
        out: The directory in which each enrollment is saved.
        limits: `max_megabytes`, `max_megapixels` and `max_queue`, as in `RequestLimits`.
    """
    token, request_limits = resolve_token(host, token), RequestLimits(**limits)
    for module_name in ("fastapi", "uvicorn", "python_multipart"):
        import_extra(module_name, "serve")
    from foveate.serving.routes import create_api
    from foveate.serving.server import run_server
    from foveate.serving.state import AppState

    model = model if isinstance(model, Model) else load(model)
    state = AppState(model, Path(out) if out else None, overwrite, request_limits, allow_enroll)
    model.predict(torch.zeros(3, 224, 224))  # The first prediction builds the runtime's session.
    run_server(create_api(state, token), host, port, page="/docs")


def config(task: str, preset: str = "default") -> str:
    """Return every setting of a task's preset, as commented TOML."""
    return get_task(task).resolve_settings(preset).to_toml()


def get_task(name: str) -> Task[Any]:
    if name not in TASKS:
        raise FoveateError(name, "no such task", f"Choose one of: {', '.join(TASKS)}")
    return resolve_name(TASKS[name])


def _check_report_path(path: StrPath, overwrite: bool, input_paths: Sequence[Path] = ()) -> None:
    distributed.run_on_main_process(lambda: check_report_path(Path(path), overwrite, input_paths))


def _write_report(
    path: StrPath,
    subtitle: str,
    model: Model,
    evaluation: Evaluation | None,
    error_analysis: ErrorAnalysis | None,
    threshold: float | None = None,
) -> None:
    thresholds = {name: resolve_threshold(x, threshold) for name, x in model.thresholds.items()}
    subtitle += f" {AGREEMENT_NOTE}" * isinstance(evaluation, AgreementEvaluation)
    subtitle = f"{subtitle} {model.describe_undertraining() or ''}".strip()
    if not distributed.get_rank():
        write_report(Path(path), subtitle, model, evaluation, error_analysis, thresholds)
