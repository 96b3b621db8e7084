"""`foveate demo`."""

import json
from itertools import count
from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options as opt
from foveate.cli.printing import print_metrics
from foveate.console import logger
from foveate.errors import FoveateError
from foveate.files import hash_file, replace_atomically

_MANIFEST_NAME = ".manifest.json"
"""Written when a demo finishes: the SHA-256 of each file that it generated, by relative path."""


def run_demo(
    task: opt.TaskName = "tag",
    out: Annotated[Path, Option(help="The output directory.")] = Path("foveate-demo"),
    device: opt.Device = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Also replace demo files that were modified.")
    ] = False,
) -> None:
    """Train on synthetic images, evaluate the model, and draw its predictions."""
    from foveate import api
    from foveate.cli.prediction.images import predict_images
    from foveate.cli.prediction.request import PredictRequest
    from foveate.data.file_search import find_images
    from foveate.engine.device import select_device

    task_definition = api.get_task(task)
    marker_path, task_directory = out / ".foveate-demo", out / task
    torch_device = select_device(device)
    if out.exists() and any(out.iterdir()) and not marker_path.exists():
        raise FoveateError(
            out, "contains files that the demo did not create", "Choose another --out"
        )
    out.mkdir(parents=True, exist_ok=True)
    marker_path.touch()
    _remove_previous_run(task_directory, overwrite)
    user_file_hashes = _hash_files(task_directory)

    train_data, test_data, train_options, test_options = task_definition.write_demo(
        task_directory / "data"
    )
    model = api.train(
        task, train_data, out=task_directory / "model", device=device, **train_options
    )
    print_metrics(api.report(model, test_data, task_directory / "report.html", **test_options))
    if not task_definition.takes_candidates:
        image_paths = find_images(task_directory / "data" / "test")
        annotated_image_directory = task_directory / "looked"
        request = PredictRequest(
            model,
            task_directory / "model",
            image_paths,
            annotated_image_directory=annotated_image_directory,
        )
        predict_images(request, torch_device)
        logger.info(f"Wrote the annotated images to {annotated_image_directory}.")
    generated_file_hashes = {
        name: digest
        for name, digest in _hash_files(task_directory).items()
        if name not in user_file_hashes
    }
    with replace_atomically(task_directory / _MANIFEST_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(generated_file_hashes))


def _remove_previous_run(directory: Path, overwrite: bool) -> None:
    """Delete the files in the manifest. Without a manifest, rename the directory instead."""
    hashes, manifest_path = _hash_files(directory), directory / _MANIFEST_NAME
    if not hashes:
        return
    try:
        expected_hashes = dict(json.loads(manifest_path.read_bytes()))
    except (OSError, TypeError, ValueError):
        backup_paths = (Path(f"{directory}.previous-{number}") for number in count(1))
        backup_path = directory.rename(next(path for path in backup_paths if not path.exists()))
        logger.info(f"Moved {directory} to {backup_path}: it has no manifest of a finished demo.")
        return
    generated_names = sorted(hashes.keys() & expected_hashes.keys())
    modified_names = [name for name in generated_names if hashes[name] != expected_hashes[name]]
    if modified_names and not overwrite:
        remedy = "Move the file, choose another --out, or pass --overwrite"
        cause = "was modified after the demo wrote it"
        raise FoveateError(directory / modified_names[0], cause, remedy)
    for name in (*generated_names, _MANIFEST_NAME):
        (directory / name).unlink()


def _hash_files(directory: Path) -> dict[str, str | None]:
    paths = (path for path in directory.rglob("*") if not path.is_dir())
    return {path.relative_to(directory).as_posix(): hash_file(path) for path in paths}
