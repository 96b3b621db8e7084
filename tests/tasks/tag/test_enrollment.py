import json
import shutil

import numpy as np
import pytest
from tag_data import NEW_SHAPES, draw_new_tag_image, draw_tag_image, write_new_tags

import foveate
from foveate.data.sample_photos import load_sample_photo
from foveate.onnx_export.onnx_file import OnnxFile

NEW_TAGS = "diamond", "triangle"


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    return write_new_tags(tmp_path_factory.mktemp("examples"), NEW_SHAPES, 9)


@pytest.fixture(scope="module")
def enrolled_directory(tagger, example_directory, tmp_path_factory):
    tagger.enroll(example_directory).save(directory := tmp_path_factory.mktemp("enrolled"))
    return directory


@pytest.fixture(scope="module")
def enrolled_tagger(enrolled_directory):
    return foveate.load(enrolled_directory)


def list_tags(model, image):
    return {label.name for label in model.predict(image).labels}


def assert_same_predictions(model, expected_model, names):
    for seed in range(100, 103):
        image, _ = draw_new_tag_image("triangle", seed)
        results = [x.predict(image, threshold=0) for x in (model, expected_model)]
        labels, expected = ([x for x in result.labels if x.name in names] for result in results)
        assert labels == expected and len(labels) == len(names)
        assert results[0].glimpses == results[1].glimpses
    assert all(model.thresholds[name] == expected_model.thresholds[name] for name in names)


def assert_tag_is_learned(model, name):
    for seed in range(100, 106):
        image, (left, top, right, bottom) = draw_new_tag_image(name, seed)
        [label] = [x for x in model.predict(image).labels if x.name == name]
        (x, y), (x1, y1, x2, y2) = label.point, label.box
        assert x1 <= x <= x2 and y1 <= y <= y2
        assert left - 7 <= x <= right + 7 and top - 5 <= y <= bottom + 5
    assert name not in list_tags(model, draw_tag_image((15, 70), (110, 10)))
    assert name not in list_tags(model, draw_tag_image())


def test_new_tags_are_found_and_old_tags_are_unchanged(tagger, enrolled_tagger):
    assert enrolled_tagger.classes == (*tagger.classes, *NEW_TAGS)
    for name in NEW_TAGS:
        assert_tag_is_learned(enrolled_tagger, name)
        assert list_tags(enrolled_tagger, draw_new_tag_image(name, 102)[0]) & {*NEW_TAGS} == {name}
    assert_same_predictions(enrolled_tagger, tagger, tagger.classes)
    assert enrolled_tagger.evaluate_validation() == tagger.evaluate_validation()


def test_second_enrollment_leaves_the_first_unchanged(tagger, tmp_path):
    first = tagger.enroll(write_new_tags(tmp_path / "first", ["triangle"], 9))
    assert_tag_is_learned(first, "triangle")
    first.save(tmp_path / "model")
    second = foveate.load(tmp_path / "model").enroll(write_new_tags(tmp_path / "b", ["diamond"], 9))
    assert_tag_is_learned(second, "diamond")
    assert_same_predictions(second, first, first.classes)


def test_table_may_have_only_positives_and_also_label_old_tags(tagger, example_directory, tmp_path):
    rows = [
        f"{example_directory}/triangle/{seed}.png,1,{int(seed % 3 == 1)},0," for seed in range(9)
    ]
    rows += [f"{example_directory}/diamond/{seed}.png,,0,0,1" for seed in range(0, 9, 3)]
    header = "image,triangle,square,absent,diamond"
    (tmp_path / "labels.csv").write_text("\n".join([header, *rows]))
    model = tagger.enroll(tmp_path / "labels.csv")
    assert set(model.classes) == {*tagger.classes, *NEW_TAGS}
    assert_tag_is_learned(model, "triangle")
    assert_same_predictions(model, tagger, tagger.classes)


def test_known_tag_is_rejected_unless_it_is_removed(tagger, example_directory, tmp_path):
    shutil.copytree(example_directory / "triangle", tmp_path / "data" / "disc")
    with pytest.raises(foveate.FoveateError) as raised:
        tagger.enroll(tmp_path / "data")
    assert "disc" in raised.value.cause and "--remove" in raised.value.remedy
    tagger.enroll(tmp_path / "data", remove=["disc"]).save(tmp_path / "model")
    model = foveate.load(tmp_path / "model")
    assert "disc" in list_tags(model, draw_new_tag_image("triangle", 102)[0])
    assert not list_tags(model, draw_tag_image(disc=(110, 10)))
    assert_same_predictions(model, tagger, ["square"])


def test_remove_and_replace_keep_the_other_tags(
    run_cli, enrolled_tagger, enrolled_directory, example_directory, tmp_path
):
    def run_enroll(*arguments):
        status = run_cli(
            "enroll", enrolled_directory, *arguments, "--out", tmp_path, "--overwrite"
        )[0]
        return foveate.load(tmp_path) if status == 0 else status

    model = run_enroll("--remove", "disc", "--remove", "diamond")
    assert model.classes == ("square", "triangle")
    assert_same_predictions(model, enrolled_tagger, model.classes)
    assert [*model.evaluate_validation().classes] == ["square"]
    model = run_enroll(example_directory, "--replace")
    assert model.classes == NEW_TAGS and model.evaluate_validation() is None
    assert_same_predictions(model.with_thresholds(), enrolled_tagger, NEW_TAGS)
    assert run_enroll("--remove", "hexagon") == 2
    assert run_enroll(*(f"--remove={name}" for name in enrolled_tagger.classes)) == 2


def test_model_without_enrollment_is_rejected(run_cli, get_tiny_run, example_directory, tmp_path):
    directory = get_tiny_run("dedupe").directory
    status, _, stderr = run_cli("enroll", directory, example_directory, "--out", tmp_path)
    assert status == 2 and "dedupe" in stderr


def test_thresholds_of_enrolled_tags_follow_a_target(tagger, enrolled_tagger):
    low, high = (enrolled_tagger.with_thresholds(target_recall=recall) for recall in (0.3, 1))
    assert all(low.thresholds[name] > high.thresholds[name] for name in NEW_TAGS)
    assert tagger.with_thresholds(target_recall=0.3).thresholds.items() < low.thresholds.items()
    assert low.with_thresholds().thresholds == enrolled_tagger.thresholds
    assert_tag_is_learned(enrolled_tagger.with_thresholds(target_precision=1), "triangle")


def test_tag_with_one_example_keeps_its_threshold(tagger, tmp_path):
    model = tagger.enroll(write_new_tags(tmp_path, ["triangle"], 1))
    assert "triangle" in list_tags(model, draw_new_tag_image("triangle", 102)[0])
    refitted = model.with_thresholds(target_recall=0.9)
    assert refitted.thresholds["triangle"] == model.thresholds["triangle"]


def test_eval_and_its_report_include_enrolled_tags(
    run_cli, enrolled_directory, example_directory, tmp_path
):
    arguments = enrolled_directory, example_directory, "--report", tmp_path / "report.html"
    metrics = json.loads(run_cli("eval", *arguments, "--json")[1])
    assert [metrics["classes"][name]["ap"] for name in NEW_TAGS] == pytest.approx([1, 1])
    assert metrics["train_overlap_count"] == 18
    assert "Labeled triangle" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        {"backbone.tune": True},
        {
            "backbone.sizes": [48, 32],
            "attention": {"steps": 2, "evidence": False, "output": "softmax"},
            "policy.kind": "gaussian",
            "views": {"crop": 0.8, "mirror": "picture"},
        },
    ],
    ids=["tuned", "paper"],
)
def test_other_networks_enroll_without_changing_old_tags(train_tiny, example_directory, settings):
    model = train_tiny(settings | {"training.epochs": 1, "training.small_set": 0})
    enrolled_tagger = model.enroll(example_directory, remove=["disc"])
    assert_same_predictions(enrolled_tagger, model, ["square"])
    assert enrolled_tagger.evaluate(example_directory).mean_ap > 0.9


@pytest.mark.slow
def test_bundled_tagger_enrolls_a_tag_and_exports_it(tmp_path):
    photo, model = load_sample_photo("coffee"), foveate.load("everyday", device="cpu")
    (directory := tmp_path / "data" / "coffee").mkdir(parents=True)
    for index in range(3):
        photo.rotate(10 * index).save(directory / f"{index}.jpg")
    photo.crop((40, 20, photo.width, photo.height)).save(path := tmp_path / "query.png")
    (enrolled_tagger := model.enroll(directory.parent, remove=["dog"])).save(tmp_path / "model")
    assert "coffee" in list_tags(enrolled_tagger, path)
    assert list_tags(enrolled_tagger, load_sample_photo("chelsea")) == {"cat"}
    assert_same_predictions(enrolled_tagger, model, enrolled_tagger.classes[:-1])
    foveate.export(tmp_path / "model", tmp_path / "model.onnx", check_on=[path])
    file = OnnxFile(tmp_path / "model.onnx")
    [scores] = file.run({"pictures": file.load_image(path)[None]})["scores"]
    np.testing.assert_allclose(scores, [*enrolled_tagger.predict(path).scores.values()], atol=1e-4)
