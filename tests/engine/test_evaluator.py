"""Copies of training images are found, in `eval` and before the validation split."""

import json
import pickle
import shutil

import classify_data
import pytest
import tiny_runs
from dedupe_data import write_coco
from PIL import Image, ImageDraw
from tiny_runs import draw_random_image

import foveate


def write_table(directory, images, **save_options):
    """Tag the images alternately as disc and square, and return the table's path."""
    directory.mkdir()
    rows = ["image,tags"]
    for index, (name, image) in enumerate(images.items()):
        image.save(directory / name, **save_options)
        rows.append(f"{name},{('disc', 'square')[index % 2]}")
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory / "labels.csv"


@pytest.mark.parametrize("task", tiny_runs.TASKS)
def test_eval_counts_every_training_image_after_the_data_moved(
    task, get_tiny_run, run_cli, tmp_path
):
    arguments, model_directory, _ = get_tiny_run(task)
    data_directory = model_directory.with_name("data")
    moved = shutil.copytree(data_directory, tmp_path / "moved")
    data = moved / arguments["data"].relative_to(data_directory)
    options = ["--candidates", moved / "raw.json"] if task == "dedupe" else []
    _, stdout, stderr = run_cli("eval", model_directory, data, "--json", *options)
    metrics = json.loads(stdout)
    assert metrics["train_overlap_count"] == foveate.check(data).counts.image_count
    assert metrics["without_train_overlap"] is None
    assert f"{metrics['train_overlap_count']} evaluated images" in stderr
    if task == "dedupe":
        labels, candidates = write_coco(tmp_path / "unseen", 40, seed=1)
        evaluation = foveate.load(model_directory).evaluate(labels, candidates=candidates)
        assert evaluation.train_overlap_count == 0


def test_metrics_are_also_given_without_transformed_copies(train_tiny, tmp_path):
    model = train_tiny(
        data=write_table(tmp_path / "a", {f"{i}.png": draw_random_image(i) for i in range(20)})
    )
    new_images = {f"new-{i}.png": draw_random_image(100 + i) for i in range(8)}
    copies = {
        "same.png": draw_random_image(0),
        "encoded.jpg": draw_random_image(1),
        "resized.png": draw_random_image(2).resize((128, 128)),
        "flipped.png": draw_random_image(3).transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        "rotated.png": draw_random_image(4).transpose(Image.Transpose.ROTATE_90),
    }
    expected = model.evaluate(write_table(tmp_path / "unseen", new_images))
    assert expected.train_overlap_count == 0
    evaluation = model.evaluate(write_table(tmp_path / "mixed", new_images | copies, quality=90))
    assert evaluation.train_overlap_count == len(copies)
    assert evaluation.without_train_overlap.mean_ap == pytest.approx(expected.mean_ap)
    assert pickle.loads(pickle.dumps(evaluation)).mean_ap == evaluation.mean_ap != expected.mean_ap
    assert [row[1] for row in evaluation.tables()[-1].rows] == [13, 8]


def test_enrolled_images_count_as_training_images(classifier, tmp_path):
    data = classify_data.write_classify_dataset(
        tmp_path / "data", dict.fromkeys(classify_data.CLASS_NAMES[3:5], 3), seed=5
    )
    options = {"way": 2, "episodes": 2}
    assert classifier.evaluate_episodes(data, **options).to_json()["train_overlap_count"] == 0
    classifier.enroll(data).save(tmp_path / "model")
    enrolled = foveate.load(tmp_path / "model")
    assert enrolled.evaluate(data).train_overlap_count == 6
    assert enrolled.evaluate_episodes(data, **options).to_json()["train_overlap_count"] == 6


def test_new_frames_of_a_fixed_camera_are_not_copies(train_tiny, tmp_path):
    def draw_frame(index):
        frame = draw_random_image(0, (320, 240))
        ImageDraw.Draw(frame).rectangle((7 * index, 100, 7 * index + 5, 105), "black")
        return frame

    frames = [
        {f"{i}.png": draw_frame(i) for i in indices} for indices in (range(24), range(24, 30))
    ]
    model = train_tiny(data=write_table(tmp_path / "train", frames[0]))
    assert model.evaluate(write_table(tmp_path / "test", frames[1])).train_overlap_count == 0


@pytest.mark.parametrize("orientation", Image.Transpose)
def test_check_finds_a_flipped_or_rotated_copy(orientation, tmp_path):
    images = {f"{i:02}.jpg": draw_random_image(i) for i in range(40)}
    images["copy.jpg"] = draw_random_image(3).transpose(orientation).resize((80, 80))
    [problem] = foveate.check(write_table(tmp_path / "data", images)).to_json()["problems"]
    assert problem["kind"] == "duplicates"
    assert problem["subjects"] == [
        [str(tmp_path / "data" / name) for name in ("03.jpg", "copy.jpg")]
    ]


def test_roboflow_augmentations_stay_on_one_side_of_the_split(train_tiny, tmp_path, capsys):
    """Each source has 7 augmentations, so a grouped split holds out a multiple of 7."""
    images = {
        f"{source}_jpg.rf.{7 * source + step:032x}.jpg": draw_random_image(source).rotate(13 * step)
        for source in range(9)
        for step in range(7)
    }
    train_tiny(data=write_table(tmp_path / "data", images))
    held_out_count = int(capsys.readouterr().err.split("validating on ")[1].split(".")[0])
    assert held_out_count in (7, 14, 21)
