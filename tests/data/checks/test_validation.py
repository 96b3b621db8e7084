import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import tiny_runs
from PIL import ExifTags, Image
from tag_data import TINY_TAG_SETTINGS, write_tag_dataset
from tiny_runs import draw_random_image

import foveate
from foveate import FoveateError
from foveate.data.checks.validation import validate_samples
from foveate.data.dataset import Dataset, Sample
from foveate.data.read import open_dataset
from foveate.data.splits import split_off_validation


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


@pytest.fixture
def faulty_dataset(tmp_path):
    """A COCO directory with one problem of each kind."""
    rotated_exif = Image.Exif()
    rotated_exif[ExifTags.Base.Orientation] = 6
    for split, names in (("train", "abcdefg"), ("test", "z")):
        directory, images, boxes = tmp_path / "data" / split, [], []
        for name in names:
            exif = rotated_exif if name == "e" else Image.Exif()
            image = draw_random_image({"z": "a", "g": "f"}.get(name, name))
            save_image(
                image, directory / f"{name}.jpg", exif=exif, quality=50 if name == "z" else 95
            )
            images.append({"id": ord(name), "file_name": f"{name}.jpg", "width": 96, "height": 64})
            box = {"d": [200, 5, 9, 9], "f": [80, 5, 40, 9]}.get(name, [5, 5, 30, 30])
            boxes.append({"image_id": ord(name), "category_id": 1, "bbox": box})
        boxes.append(boxes[0] | {"category_id": 2, "iscrowd": 1})
        classes = [{"id": 1, "name": "red fox"}, {"id": 2, "name": "Red_Fox"}]
        labels = {"images": images, "annotations": boxes, "categories": classes}
        (directory / "labels.json").write_text(json.dumps(labels))
    (tmp_path / "data/train/b.jpg").rename(tmp_path / "data/train/u.jpg")
    truncated = tmp_path / "data/train/c.jpg"
    truncated.write_bytes(truncated.read_bytes()[:-400])
    return tmp_path / "data"


def test_check_counts_boxes_and_reports_each_problem(faulty_dataset, run_cli):
    status, stdout, _ = run_cli("check", faulty_dataset, "--json")
    result = json.loads(stdout)
    assert (status, result["pictures"], result["classes"]) == (0, 8, {"red fox": 8, "Red_Fox": 2})
    assert result["splits"]["test"] == {"pictures": 1, "classes": {"red fox": 1, "Red_Fox": 1}}
    stems_by_kind = {
        problem["kind"]: [sorted(Path(n).stem for n in names) for names in problem["subjects"]]
        for problem in result["problems"]
    }
    assert stems_by_kind == {
        "missing": [["b"]],
        "unlabelled": [["u"]],
        "unreadable": [["c"]],
        "box-outside": [["d"]],
        "turned": [["e"]],
        "box-past-edge": [["f"]],
        "duplicates": [["f", "g"]],
        "duplicates-across-splits": [["a", "z"]],
        "similar-names": [["'Red_Fox'", "'red fox'"]],
    }


def test_training_prints_the_same_problems(faulty_dataset, train_tiny, capsys):
    problems = [str(p) for p in foveate.check(faulty_dataset).problems[2:]]
    capsys.readouterr()
    train_tiny(data=faulty_dataset)
    stderr = capsys.readouterr().err
    assert [stderr.count(problem) for problem in problems] == [1] * 7
    assert "b.jpg" in stderr and "u.jpg" in stderr and "test: red fox 1, Red_Fox 1" in stderr


def test_check_of_clean_data_finds_no_problems_and_does_not_import_torch(tmp_path):
    for index in range(40):
        save_image(draw_random_image(index), tmp_path / "ab"[index % 2] / f"{index}.png")
    command = [sys.executable, "-X", "importtime", "-m", "foveate", "check", tmp_path, "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(process.stdout)["problems"] == []
    assert " torch\n" not in process.stderr and " numpy\n" in process.stderr


def split_dataset(directory, seed, fraction=0.2, **read_options):
    dataset = open_dataset(directory, **read_options)
    return split_off_validation(
        validate_samples(dataset, dataset, None, fraction)[0], fraction, seed
    )


@pytest.mark.parametrize("seed", range(3))
def test_holdout_keeps_near_duplicates_together(tmp_path, seed):
    for index in range(40):
        directory = tmp_path / "ab"[index % 2]
        save_image(draw_random_image(index, (200, 150)), directory / f"{index}.png")
        save_image(
            draw_random_image(index, (140, 105)),
            directory / f"{99 - index} copy {index}.jpg",
            quality=60,
        )
    training, validation = (
        {path.stem.split()[-1] for path in part.paths} for part in split_dataset(tmp_path, seed)
    )
    assert (len(training), len(validation), training & validation) == (32, 8, set())


def write_video(directory):
    panorama = draw_random_image(directory.name, (900, 300))
    for frame in range(50):
        save_image(
            panorama.crop((3 * frame, 0, 3 * frame + 400, 300)), directory / f"frame{frame}.jpg"
        )


@pytest.mark.parametrize("fraction", [0.1, 0.2])
def test_video_frames_are_held_out_in_contiguous_blocks(tmp_path, fraction):
    for video in "abcd":
        write_video(tmp_path / video)
    _, validation = split_dataset(tmp_path, 0, fraction)
    for video in "abcd":
        frames = sorted(int(p.stem[5:]) for p in validation.paths if p.parent.name == video)
        block_count = sum(frame - 1 not in frames for frame in frames)
        assert 0 < block_count <= min(2, len(frames) / 3)
    assert len(validation) == pytest.approx(200 * fraction, abs=6)


def test_video_frame_and_its_duplicate_share_a_block(tmp_path):
    for video in "ab":
        write_video(tmp_path / video)
    for frame in range(0, 50, 5):
        Image.open(tmp_path / f"a/frame{frame}.jpg").save(
            tmp_path / f"a/copy{frame}.jpg", quality=85
        )
    for seed in range(4):
        held_out = {
            path.stem for path in split_dataset(tmp_path, seed)[1].paths if path.parent.name == "a"
        }
        assert all((f"frame{n}" in held_out) == (f"copy{n}" in held_out) for n in range(0, 50, 5))


@pytest.mark.parametrize("seed", range(4))
def test_smallest_group_is_held_out_if_all_exceed_the_fraction(seed):
    groups = [*"xxxyy" * 20, None, None]
    samples = [Sample(Path(str(n)), frozenset("a"), group=group) for n, group in enumerate(groups)]
    _, validation = split_off_validation(
        Dataset(Path(), "table", ("a",), tuple(samples)), 0.1, seed
    )
    assert Counter(sample.group for sample in validation.samples if sample.group) == {"y": 40}


def test_directory_groups_ignore_class_levels_but_not_a_site_named_like_a_tag():
    def get_groups(*entries):
        samples = tuple(
            Sample(Path(directory, "1.jpg"), frozenset([tag])) for directory, tag in entries
        )
        dataset = open_dataset(Dataset(Path(), "table", (), samples), group_by="folder")
        return [sample.group for sample in dataset.samples]

    assert get_groups(("Cats/north", "cats"), ("be\u0301be\u0301/north", "bébé")) == ["north"] * 2
    groups = get_groups(("river", "river"), ("river", "deer"), ("hill", "deer"))
    assert groups == ["river", "river", "hill"]


@pytest.mark.parametrize("group_by", ["folder", "time", "site"])
def test_groups_are_held_out_whole(tmp_path, group_by):
    rows = ["image,site,tags"]
    for index in range(60):
        camera, name, exif = index % 5, "ab"[index % 2], Image.Exif()
        timestamp = f"2020:01:01 0{camera}:{index // 10:02}:{5 * (index % 10):02}"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = timestamp
        save_image(
            draw_random_image(index),
            tmp_path / name / f"camera{camera}" / f"{index}.jpg",
            exif=exif,
        )
        rows.append(f"{name}/camera{camera}/{index}.jpg,site {camera},{name}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    _, validation = split_dataset(tmp_path / "labels.csv", 0, group_by=group_by)
    assert list(Counter(path.parent.name for path in validation.paths).values()) == [12]


@pytest.mark.parametrize("group_by", ["folder", "time"])
def test_group_by_without_any_group_is_rejected(tag_labels, group_by):
    with pytest.raises(FoveateError) as raised:
        open_dataset(tag_labels, group_by=group_by)
    assert raised.value.subject == tag_labels
    assert f"--group-by {group_by}" in raised.value.cause


def test_model_trained_with_groups_is_evaluated_by_group(tmp_path, tag_labels, run_cli):
    rows = ["image,tags"]
    for seed, site in enumerate(["east", "north", "west"]):
        lines = write_tag_dataset(tmp_path / "data" / site, 8, seed).read_text().splitlines()[1:]
        rows += [f"{site}/{line}" for line in lines if not line.endswith(",")]
    (data := tmp_path / "data/all.csv").write_text("\n".join(rows))
    model = foveate.train(
        "tag", data, out=tmp_path / "model", settings=TINY_TAG_SETTINGS, group_by="folder"
    )
    groups = json.loads(run_cli("eval", tmp_path / "model", data, "--json")[1])["groups"]
    dataset = open_dataset(data)
    west_metrics = model.evaluate(
        dataset.with_samples(s for s in dataset.samples if "west" in s.path.parts)
    )
    assert list(groups) == ["east", "north", "west"]
    assert groups["west"] == {"pictures": 6, **west_metrics.headline()}
    assert "By group" in run_cli("eval", tmp_path / "model", data)[1]
    assert "groups" not in model.evaluate(tag_labels).to_json()


@pytest.mark.parametrize("task", tiny_runs.TASKS)
def test_every_task_validates_on_whole_groups_and_evaluates_each(task, tmp_path):
    arguments = tiny_runs.prepare_tiny_run(task, tmp_path / "data")
    candidates = arguments.get("candidates")
    dataset = open_dataset(arguments["data"], labels_only=bool(candidates))
    # The generated shapes repeat, and such near-duplicates would merge the two groups.
    for index, path in enumerate([] if candidates else dataset.paths):
        Image.blend(Image.open(path), draw_random_image(index, Image.open(path).size), 0.5).save(
            path
        )
    sites = ["north" if n % 5 < 3 else "south" for n in range(len(dataset))]
    data = dataset.with_samples(
        replace(s, group=g) for s, g in zip(dataset.samples, sites, strict=True)
    )
    arguments["settings"] = arguments["settings"] | {"training.small_set": 0}
    model = foveate.train(**arguments | {"data": data}, out=tmp_path / "model", group_by="site")
    validation_metrics = model.evaluate_validation().to_json()
    assert (
        validation_metrics.get("pictures", validation_metrics.get("examples"))
        in Counter(sites).values()
    )
    groups = model.evaluate(data, candidates=candidates).to_json()["groups"]
    assert {name: metrics.pop("pictures") for name, metrics in groups.items()} == Counter(sites)
    assert all(groups.values())
