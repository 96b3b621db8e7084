"""An interrupted `predict --out` keeps its results, and `--resume` completes the same file."""

import json
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from detect_data import write_detect_dataset


@contextmanager
def limit_file_size(byte_count):
    """Writes beyond `byte_count` fail as they do on a full disk, after a partial write."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(scope="module")
def many_images(tmp_path_factory):
    return write_detect_dataset(tmp_path_factory.mktemp("many"), 75).parent


def test_every_format_resumes_after_a_full_disk(run_cli, interrupt_command, output_case):
    arguments, path = output_case
    journal = Path(f"{path}.partial")
    assert run_cli(*arguments)[0] == 0
    expected = path.read_bytes()
    path.unlink()
    interrupt_command(1 if "--candidates" in arguments else 12, *arguments)
    lines = journal.read_bytes().splitlines(keepends=True)

    with limit_file_size(len(b"".join(lines[:8])) + 20):
        assert run_cli(*arguments, "--overwrite")[0] == 2
    assert not path.exists()
    assert journal.read_bytes() == b"".join(lines[:8]) + lines[8][:20]
    assert run_cli(*arguments)[0] == 2
    assert run_cli(*arguments, "--resume")[0] == 0
    assert path.read_bytes() == expected
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("finished_count", [3, 67, 75])
def test_resume_after_ctrl_c_reports_only_the_remaining_images(
    run_cli, interrupt_command, models, many_images, tmp_path, finished_count
):
    def get_arguments(name):
        outputs = "--out", tmp_path / f"{name}.jsonl", "--draw", tmp_path / name
        return "predict", models["tag"], many_images, *outputs

    expected_lines = run_cli(*get_arguments("uninterrupted"), "--json")[1].splitlines()
    interrupt_command(finished_count, *get_arguments("resumed"))
    assert not (tmp_path / "resumed.jsonl").exists()
    status, printed, _ = run_cli(*get_arguments("resumed"), "--resume", "--json")
    assert (status, printed.splitlines()) == (0, expected_lines[finished_count:])
    assert (tmp_path / "resumed.jsonl").read_text().splitlines() == expected_lines
    assert len(list((tmp_path / "resumed").iterdir())) == 75


def test_a_running_process_locks_its_output_and_resumes_after_sigkill(
    run_cli, models, many_images, tmp_path
):
    path = tmp_path / "out.jsonl"
    arguments = "predict", models["tag"], many_images, "--out", path
    # The process blocks on its small stdout pipe, so it cannot finish.
    launch = [sys.executable, "-u", "-m", "foveate", *arguments, "--json"]
    with subprocess.Popen(launch, stdout=subprocess.PIPE, bufsize=0, pipesize=4096) as process:
        try:
            first_line = process.stdout.readline()
            assert run_cli(*arguments, "--overwrite")[0] == 2
        finally:
            process.kill()
    assert not path.exists()
    status, printed, _ = run_cli(*arguments, "--resume", "--json")
    assert status == 0 and 0 < len(printed.splitlines()) < 75
    lines = path.read_bytes().splitlines(keepends=True)
    assert lines[0] == first_line
    expected_paths = sorted(map(str, many_images.glob("*.png")))
    assert [json.loads(line)["image"] for line in lines] == expected_paths


@pytest.mark.slow
def test_two_processes_resume_and_draw(interrupt_command, models, many_images, tmp_path):
    path, draw_directory = tmp_path / "out.jsonl", tmp_path / "annotated"
    arguments = "predict", models["tag"], many_images, "--out", path, "--draw", draw_directory
    interrupt_command(5, *arguments, "--device=cpu")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = [*launcher, *loopback, "-m", "foveate", *arguments, "--device=cpu", "--resume"]
    process = subprocess.run([*launch, "--json"], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    lines = path.read_text().splitlines()
    assert [line for line in process.stdout.splitlines() if line.startswith("{")] == lines[5:]
    expected_paths = sorted(map(str, many_images.glob("*.png")))
    assert [json.loads(line)["image"] for line in lines] == expected_paths
    assert len(list(draw_directory.iterdir())) == 75


def test_resume_rejects_another_model_options_or_inputs(
    run_cli, interrupt_command, models, labels, tmp_path
):
    images = shutil.copytree(labels.parent, tmp_path / "images")
    output, journal = ("--out", tmp_path / "out.jsonl"), tmp_path / "out.jsonl.partial"
    interrupt_command(3, "predict", models["detect"], images, *output)
    expected = journal.read_bytes()
    for changed in (
        [models["tag"], images],
        [models["detect"], images, "--threshold", 0.9],
        [models["detect"], images, "--target-recall", 0.5],
        [models["detect"], images, "--tile", 100],
        [models["detect"], images, "--images", labels],
        [models["detect"], images, "--draw", tmp_path / "annotated"],
        [models["detect"], images / "p0.png"],
        [models["detect"], labels.parent],
    ):
        assert run_cli("predict", *changed, *output, "--resume")[0] == 2, changed
    shutil.copy(images / "p5.png", images / "p1.png")
    assert run_cli("predict", models["detect"], images, *output, "--resume")[0] == 2
    assert journal.read_bytes() == expected
    shutil.copy(labels.parent / "p1.png", images)
    assert run_cli("predict", models["detect"], images, *output, "--resume")[0] == 0


def test_resume_keeps_an_unrelated_partial_file(run_cli, predict_arguments, tmp_path):
    (tmp_path / "out.csv.partial").write_text("a download")
    assert run_cli(*predict_arguments["tag"], "--out", tmp_path / "out.csv", "--resume")[0] == 2
    assert (tmp_path / "out.csv.partial").read_text() == "a download"


def test_a_run_without_any_result_leaves_no_file(run_cli, models, tmp_path):
    (image := tmp_path / "corrupt.jpg").write_text("not an image")
    assert run_cli("predict", models["tag"], image, "--out", tmp_path / "out.csv")[0] == 2
    assert list(tmp_path.iterdir()) == [image]
