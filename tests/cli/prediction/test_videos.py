"""Videos as the input of `foveate predict` and of `model.predict`."""

import csv
import gc
import json
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image
from video_data import create_frames, damage_frame, get_frame_number, write_video

import foveate
from foveate import FoveateError
from foveate.cli.prediction import stream
from foveate.data.image import ImageLoader
from foveate.data.read import read_dataset
from foveate.visualization.overlay import Overlay


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "clip.mp4", create_frames(12))


@pytest.fixture(scope="module")
def model(models):
    return foveate.load(models["tag"])


def parse_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def read_images(path):
    return [ImageLoader().load(frame).image for frame in foveate.read_video(path)]


@pytest.mark.parametrize("task", ["tag", "classify", "detect"])
def test_frames_give_the_results_of_the_same_images(models, video, task):
    model, images = foveate.load(models[task]), read_images(video)[::4]
    results = model.predict(foveate.read_video(video, frame_stride=4))
    for index, result, expected in zip([0, 4, 8], results, model.predict(images), strict=True):
        position = {"image": str(video), "frame_index": index, "timestamp": index / 10}
        assert result.to_json() == expected.to_json() | position
        assert np.array_equal(result.draw(), expected.draw())


def test_results_hold_no_frames_and_can_be_drawn_later(model, tmp_path):
    path = write_video(tmp_path / "long.mp4", create_frames(24))
    results = list(model.predict(path))
    gc.collect()
    assert not any(type(item) is av.VideoFrame for item in gc.get_objects())
    assert [get_frame_number(results[i].load_image().image) for i in (20, 3)] == [20, 3]


def test_images_videos_and_failures_keep_their_order(run_cli, models, video, labels, tmp_path):
    damaged = damage_frame(shutil.copy(video, tmp_path / "damaged.mp4"), 4)
    (text := tmp_path / "text.mp4").write_text("not a video")
    image = labels.parent / "p0.png"
    arguments = "predict", models["tag"], text, damaged, image, "--frame-stride", 4
    status, printed, _ = run_cli(*arguments, "--json", "--out", tmp_path / "out.csv")
    expected = [
        (text, None, True),
        *((damaged, i, i == 4) for i in (0, 4, 8)),
        (image, None, False),
    ]
    rows = [(x["image"], x.get("frame_index"), "error" in x) for x in parse_lines(printed)]
    assert (status, rows) == (0, [(str(path), *others) for path, *others in expected])
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        positions = [(row["frame_index"], row["timestamp"]) for row in csv.DictReader(file)]
    assert positions == [("", ""), ("0", "0.0"), ("4", "0.4"), ("8", "0.8"), ("", "")]
    assert f"{damaged} frame 8 (0.80 s)\t" in run_cli(*arguments)[1]


def test_videos_in_a_directory_are_skipped_with_a_message(run_cli, models, video, tmp_path):
    shutil.copy(video, tmp_path)
    status, _, message = run_cli("predict", models["tag"], tmp_path)
    assert status == 2 and "clip.mp4" in message
    Image.new("RGB", (40, 30)).save(tmp_path / "clip.jpg")
    status, printed, message = run_cli("predict", models["tag"], tmp_path, "--json")
    assert [record["image"] for record in parse_lines(printed)] == [str(tmp_path / "clip.jpg")]
    assert status == 0 and "clip.mp4" in message


def test_annotated_video_is_upright_and_plays_in_real_time(run_cli, models, tmp_path):
    frames = create_frames(12, 201, 131)
    path = write_video(tmp_path / "a/clip.mov", frames, pixel_format="yuv444p", degrees=90)
    arguments = "predict", models["tag"], path, "--frame-stride", 4, "--threshold", 0
    arguments += "--draw", tmp_path / "out"
    assert run_cli(*arguments)[0] == 0
    [output] = (tmp_path / "out").iterdir()
    assert output.name == "clip.foveate.mp4"
    assert [frame.timestamp for frame in foveate.read_video(output)] == [0, 0.4, 0.8]
    results = foveate.load(models["tag"]).predict(foveate.read_video(path, 4), threshold=0)
    for image, result in zip(read_images(output), results, strict=True):
        assert image.size == (132, 202)
        pixels = np.asarray(image, float)[:201, :131]
        errors = [np.abs(pixels - x).mean() for x in (result.draw(), result.load_image().image)]
        assert errors[0] < errors[1] / 2

    assert run_cli(*arguments)[0] == 2
    other_path = write_video(tmp_path / "b/clip.mov", create_frames(1))
    assert run_cli(*arguments[:2], other_path, *arguments[3:], "--overwrite")[0] == 0
    assert len(read_images(output)) == 3 and len(list(output.parent.iterdir())) == 2


def test_failure_to_draw_keeps_the_results(run_cli, models, video, tmp_path, monkeypatch):
    monkeypatch.setattr(Overlay, "render_image", lambda *_: 1 / 0)
    status, printed, message = run_cli("predict", models["tag"], video, "--draw", tmp_path)
    assert (status, len(printed.splitlines()), message.count("was not drawn")) == (0, 12, 1)
    assert not list(tmp_path.iterdir())


def test_draw_video_writes_the_results_of_one_video(model, video, labels, tmp_path):
    foveate.draw_video(model.predict(video), path := tmp_path / "out.mp4")
    assert len(read_images(path)) == 12
    for results, out, overwrite, message in [
        (model.predict(video), path, False, "exists"),
        (model.predict(video), video, True, "input"),
        (model.predict([video, labels.parent / "p0.png"]), tmp_path / "mixed.mp4", False, "p0"),
    ]:
        with pytest.raises(FoveateError, match=message):
            foveate.draw_video(results, out, overwrite=overwrite)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("finished_count", [5, 7, 13])
def test_resume_completes_the_same_file_and_videos(
    run_cli, interrupt_command, models, video, labels, tmp_path, monkeypatch, finished_count
):
    monkeypatch.setattr(stream, "_CPU_CHUNK_SIZE", 4)
    inputs = video, labels.parent / "p0.png", shutil.copy(video, tmp_path / "second.mp4")

    def get_arguments(name):
        outputs = "--out", tmp_path / f"{name}.jsonl", "--draw", tmp_path / name
        return "predict", models["tag"], *inputs, "--threshold", 0, *outputs, "--frame-stride", 2

    expected_lines = run_cli(*get_arguments("expected"), "--json")[1].splitlines()
    interrupt_command(finished_count, *get_arguments("resumed"))
    assert run_cli(*get_arguments("resumed")[:-1], 3, "--resume")[0] == 2
    status, printed, _ = run_cli(*get_arguments("resumed"), "--resume", "--json")
    assert (status, printed.splitlines()) == (0, expected_lines[finished_count:])
    assert (tmp_path / "resumed.jsonl").read_text().splitlines() == expected_lines
    assert len(list((tmp_path / "resumed").iterdir())) == 3
    for name in ("clip.foveate.mp4", "second.foveate.mp4"):
        assert read_images(tmp_path / "resumed" / name) == read_images(tmp_path / "expected" / name)


@pytest.mark.slow
def test_two_processes_share_the_frames(run_cli, models, video, tmp_path):
    arguments = "predict", models["tag"], video, "--frame-stride=5", "--device=cpu"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    outputs = "--out", tmp_path / "out.jsonl", "--draw", tmp_path
    launch = [*launcher, *loopback, "-m", "foveate", *arguments, *outputs]
    process = subprocess.run(launch, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert [x["frame_index"] for x in parse_lines(outputs[1].read_text())] == [0, 5, 10]
    assert len(read_images(tmp_path / "clip.foveate.mp4")) == 3


def test_prelabels_of_videos_have_the_frames_as_images(run_cli, models, video, tmp_path):
    other_video = write_video(tmp_path / "other/clip.mp4", create_frames(1))
    arguments = "predict", models["tag"], video, other_video, "--frame-stride", 5
    assert run_cli(*arguments, "--format", "cvat", "--out", tmp_path / "out")[0] == 0
    paths = read_dataset(tmp_path / "out").paths
    assert {path.name: get_frame_number(ImageLoader().load(path).image) for path in paths} == {
        f"{video.parent.name}_clip_000000.jpg": 0,
        "other_clip_000000.jpg": 0,
        "clip_000005.jpg": 5,
        "clip_000010.jpg": 10,
    }


@pytest.mark.parametrize(
    "flags",
    [
        ["--out", "out.json"],
        ["--out", "out.json", "--format", "coco"],
        ["--out", "out", "--format", "xmp"],
        ["--out", "out", "--format", "directories", "--link"],
    ],
)
def test_outputs_that_need_image_files_reject_a_video(
    run_cli, models, video, tmp_path, monkeypatch, flags
):
    monkeypatch.chdir(tmp_path)
    status, _, message = run_cli("predict", models["detect"], video, *flags)
    assert status == 2 and str(video) in message and not list(tmp_path.iterdir())
