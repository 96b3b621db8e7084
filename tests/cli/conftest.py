import builtins
import json
import tarfile
from itertools import count

import pytest
from dedupe_data import write_coco
from detect_data import write_detect_dataset
from saved_predictions import FIXTURE_DIRECTORY


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """The directory of a small saved model, by task."""
    root = tmp_path_factory.mktemp("models")
    with tarfile.open(FIXTURE_DIRECTORY / "format-1.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return {task: root / task / "model" for task in ("tag", "classify", "detect", "dedupe")}


@pytest.fixture(scope="package")
def labels(tmp_path_factory):
    """A COCO file beside its 12 images."""
    return write_detect_dataset(tmp_path_factory.mktemp("images"), 12, seed=3)


@pytest.fixture(scope="package")
def dedupe_files(tmp_path_factory):
    """The ground truth and the candidates."""
    return write_coco(tmp_path_factory.mktemp("dedupe"), 12, seed=3)


@pytest.fixture(scope="package")
def predict_arguments(tmp_path_factory, models, labels, dedupe_files):
    """The arguments of `foveate predict` before --out, by kind of prediction."""
    rows = [row | {"score": 0.5} for row in json.loads(labels.read_text())["annotations"]]
    rows.append({"image_id": 100, "category_id": 3, "score": 0.5, "bbox": [9, 9, 40, 40]})
    boxes = tmp_path_factory.mktemp("boxes") / "boxes.json"
    boxes.write_text(json.dumps([row for row in rows if row["image_id"] < 104]))
    arguments = {task: ["predict", models[task], labels.parent] for task in models}
    return arguments | {
        "boxes": [*arguments["classify"], "--boxes", boxes, "--images", labels],
        "detect": [*arguments["detect"], "--images", labels],
        "dedupe": ["predict", models["dedupe"], "--candidates", dedupe_files[1]],
    }


@pytest.fixture(
    params=[
        "tag.jsonl",
        "tag.csv",
        "classify.csv",
        "boxes.json",
        "boxes.jsonl",
        "detect.json",
        "detect.csv",
        "dedupe.json",
        "dedupe.json.gz",
    ]
)
def output_case(request, predict_arguments, tmp_path):
    """The arguments and the --out path of each output format."""
    path = tmp_path / request.param
    return [*predict_arguments[request.param.partition(".")[0]], "--out", path], path


@pytest.fixture
def interrupt_command(run_cli):
    """Runs a command with --json, and presses Ctrl-C as result `result_count` is printed."""

    def run_until_result(result_count, *arguments):
        numbers = count(1)

        def print_or_interrupt(*_, **__):
            if next(numbers) == result_count:
                raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(builtins, "print", print_or_interrupt)
            assert run_cli(*arguments, "--json")[0] == 130

    return run_until_result
