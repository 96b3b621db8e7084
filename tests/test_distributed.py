"""Two processes on the CPU, launched by torchrun and communicating over loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import foveate

SCRIPT = Path(__file__).parent / "helpers" / "run_distributed.py"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def output_root(tmp_path_factory, tag_labels, tag_test_labels):
    """The output of one launch for all tests, since startup takes most of the time."""
    directory = tmp_path_factory.mktemp("two")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = [*launcher, *loopback, SCRIPT, directory, tag_labels, tag_test_labels]
    process = subprocess.run(arguments, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr
    (directory / "stdout").write_text(process.stdout)
    return directory


def read_records(output_root):
    return [json.loads((output_root / f"process-{rank}.json").read_text()) for rank in (0, 1)]


def test_two_processes_reach_the_accuracy_of_one(output_root, tagger, tag_test_labels):
    models = tagger, foveate.load(output_root / "tag")
    expected, actual = (model.evaluate(tag_test_labels).headline()["mAP"] for model in models)
    assert actual == pytest.approx(expected, abs=0.02)
    assert actual > 0.95


def test_every_task_ends_with_the_same_weights_in_both_processes(output_root):
    first, second = read_records(output_root)
    assert len(first["models"]) == 5
    assert first["models"] == second["models"]


def test_features_of_each_image_are_computed_once(output_root, tag_labels):
    first, second = (set(record["computed"]) for record in read_records(output_root))
    assert first and second and not first & second
    assert len(first | second) == len(
        {path.read_bytes() for path in tag_labels.parent.glob("*.png")}
    )


def test_every_image_is_predicted_once_and_reported_in_order(output_root, tag_test_labels):
    first, second = (record["predicted"] for record in read_records(output_root))
    expected = list(foveate.load(output_root / "tag", device="cpu").predict(tag_test_labels.parent))
    assert first and second and sorted(first + second) == [result.image for result in expected]
    written = [json.loads(line) for line in (output_root / "tags.jsonl").read_text().splitlines()]
    assert [row["image"] for row in written] == [result.image for result in expected]
    for row, result in zip(written, expected, strict=True):
        assert row["scores"] == pytest.approx(result.scores, abs=1e-3)


def test_gathered_metrics_equal_those_of_one_process(output_root, tag_test_labels):
    [line] = [
        line for line in (output_root / "stdout").read_text().splitlines() if line.startswith("{")
    ]
    expected = foveate.load(output_root / "tag", device="cpu").evaluate(tag_test_labels).to_json()
    assert json.loads(line) == json.loads(json.dumps(expected))


@pytest.mark.parametrize("task", ["classify", "detect"])
def test_the_other_tasks_predict_every_image_once(output_root, task):
    written = [json.loads(line)["image"] for line in (output_root / f"{task}.jsonl").open()]
    assert sorted(written) == sorted(map(str, (output_root / "0" / task).rglob("*.png")))
