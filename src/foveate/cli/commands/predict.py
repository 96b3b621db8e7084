"""`foveate predict`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from foveate.cli import options as opt
from foveate.cli.distributed import join_process_group
from foveate.cli.models import apply_tiling, limit_glimpses, load_model, require_classifier
from foveate.errors import FoveateError

_PRELABEL_PANEL = "Pre-labels"


def run_prediction(
    context: typer.Context,
    model: opt.ModelDirectory,
    inputs: Annotated[
        list[Path] | None,
        Argument(metavar="INPUT...", help="Images, directories of images, or videos."),
    ] = None,
    candidates: opt.Candidates = None,
    boxes: Annotated[
        Path | None, Option(help="A detector's results, to classify each box.")
    ] = None,
    images: Annotated[
        Path | None,
        Option(help="A COCO file with the image ids, or the candidates' image directory."),
    ] = None,
    json: opt.Json = False,
    out: Annotated[
        Path | None,
        Option(help="Write to a .jsonl, .csv or COCO .json file, or with --format to a directory."),
    ] = None,
    format: Annotated[
        str | None,
        Option(
            help="coco, yolo, voc, cvat, label-studio, xmp or directories.",
            rich_help_panel=_PRELABEL_PANEL,
        ),
    ] = None,
    link: Annotated[
        bool,
        Option(
            "--link",
            help="In directories, create symbolic links instead of copies.",
            rich_help_panel=_PRELABEL_PANEL,
        ),
    ] = False,
    merge: Annotated[
        bool,
        Option(
            "--merge",
            help="In xmp, add the keywords to existing sidecars.",
            rich_help_panel=_PRELABEL_PANEL,
        ),
    ] = False,
    stem_sidecars: Annotated[
        bool,
        Option(
            "--stem-sidecars",
            help="In xmp, write a.xmp instead of a.jpg.xmp.",
            rich_help_panel=_PRELABEL_PANEL,
        ),
    ] = False,
    frame_stride: Annotated[int, Option(min=1, help="Predict on every Nth frame of a video.")] = 1,
    tile: opt.Tile = None,
    draw: Annotated[
        Path | None, Option(help="Draw predictions and attention into this directory.")
    ] = None,
    max_glimpses: opt.MaxGlimpses = None,
    threshold: opt.Threshold = None,
    target_recall: opt.TargetRecall = None,
    target_precision: opt.TargetPrecision = None,
    device: opt.Device = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue an interrupted run with the same --out.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace --out and annotated copies.")
    ] = False,
) -> None:
    """Predict on images or videos, or on a detector's raw boxes."""
    from foveate.cli.prediction.candidates import predict_candidates
    from foveate.cli.prediction.images import predict_images
    from foveate.cli.prediction.request import PredictRequest
    from foveate.data.inputs import check_candidates_argument, iterate_images
    from foveate.engine.device import select_device
    from foveate.tasks.protocol import SupportsCandidates

    if resume and not out:
        raise FoveateError("--resume", "needs --out", "Pass the --out of the interrupted run")
    prelabel_output = None
    if format or link or merge or stem_sidecars:
        from foveate.data.prelabeling import PrelabelOutput

        if not (format and out) or candidates:
            cause, remedy = "need --format, --out and images", "Pass INPUT --format NAME --out PATH"
            raise FoveateError("pre-labels", cause, remedy)
        prelabel_output = PrelabelOutput(format, out, overwrite, link, merge, stem_sidecars)
    for path in inputs or []:
        if not path.exists():
            raise FoveateError(path, "no such file or directory", "Check the path")
    image_paths = [Path(str(path)) for path in iterate_images(inputs or [])]
    is_main_process = join_process_group(context, device)
    if (candidates or boxes) and not is_main_process:
        return  # A file of boxes is not sharded across processes.
    loaded_model = load_model(model, device, threshold, target_recall, target_precision)
    loaded_model = apply_tiling(limit_glimpses(loaded_model, model, max_glimpses), model, tile)
    check_candidates_argument(str(model), isinstance(loaded_model, SupportsCandidates), candidates)
    request = PredictRequest(
        model=loaded_model,
        model_directory=model,
        image_paths=image_paths,
        has_threshold_target=target_recall is not None or target_precision is not None,
        threshold=threshold,
        tile=tile,
        frame_stride=frame_stride,
        candidates=candidates,
        boxes=boxes,
        image_source=images,
        as_json=json,
        output_path=out,
        prelabel_output=prelabel_output,
        annotated_image_directory=draw,
        resume=resume,
        overwrite=overwrite,
        is_main_process=is_main_process,
    )
    if frame_stride > 1 and not request.video_paths:
        raise FoveateError("--frame-stride", "needs a video", "Pass each video's path as an INPUT")
    if candidates:
        if image_paths or draw:
            cause = "accepts neither INPUT nor --draw with --candidates"
            raise FoveateError(model, cause, "Pass the candidates' images with --images")
        predict_candidates(request)
        return
    if not image_paths:
        raise FoveateError(model, "no INPUT was given", "Pass an image or a directory after MODEL")
    if boxes:
        require_classifier(loaded_model, model, "--boxes")
    predict_images(request, select_device(device))
