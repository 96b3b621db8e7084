import html
import json
import re

import pytest
import tiny_runs
from classify_data import CLASS_NAMES, write_classify_dataset
from detect_data import write_detect_dataset
from tag_data import TAG_SETTINGS, write_tag_dataset

import foveate

MARKUP_NAME, CHINESE_NAME = '<b>&"', "高"


def list_label_errors(report):
    section = report.read_text("utf-8").split("Likeliest label errors")[1].split("<h2>")[0]
    return [html.unescape(name).split("/")[-1] for name in re.findall("<code>(.*?)<", section)]


@pytest.mark.parametrize("task", tiny_runs.TASKS)
def test_training_writes_a_report_without_absolute_paths(task, tmp_path):
    request, report = tiny_runs.prepare_tiny_run(task, tmp_path / "data"), tmp_path / "report.html"
    foveate.train(**request, out=tmp_path / "model", report=report)
    text = report.read_text("utf-8")
    assert all(part in text for part in ("this model", "By class", "<polyline", "<img"))
    assert str(tmp_path) not in text


def test_train_command_writes_the_report_outside_the_model_directory(run_cli, tag_labels, tmp_path):
    small_model_flags = "--backbone", "resnet18.a1_in1k", "--size", 32, "--set", "training.epochs=1"
    outputs = "--out", tmp_path / "m", "--track", "tensorboard"
    assert run_cli("train", "tag", tag_labels, *outputs, *small_model_flags)[0] == 0
    assert (tmp_path / "m.report.html").exists() and not list(tmp_path.glob("m/*.html"))
    [events] = tmp_path.glob("m/logs/*/events*")
    assert b"training/validation_mAP" in events.read_bytes()


def test_mislabeled_image_is_the_first_label_error(classifier, tmp_path):
    data = write_classify_dataset(tmp_path / "kinds", dict.fromkeys(CLASS_NAMES[:3], 5), seed=2)
    (data / CLASS_NAMES[0] / "0.png").rename(data / CLASS_NAMES[1] / "mislabeled.png")
    foveate.report(classifier, data, tmp_path / "report.html")
    assert list_label_errors(tmp_path / "report.html")[0] == "mislabeled.png"


def test_unlabeled_object_is_the_first_label_error(detector, tmp_path):
    labels = write_detect_dataset(tmp_path / "shapes", 15, seed=1)
    document = json.loads(labels.read_text())
    document["annotations"] = [row for row in document["annotations"] if row["image_id"] != 104]
    document["annotations"].append({"image_id": 104, "category_id": 7, "bbox": [40, 40, -10, 12]})
    labels.write_text(json.dumps(document))
    foveate.report(detector, labels, tmp_path / "report.html")
    assert list_label_errors(tmp_path / "report.html")[0] == "p4.png"


def test_misclassified_box_caption_names_the_ground_truth(detector, tmp_path):
    labels = write_detect_dataset(tmp_path / "shapes", 15, seed=1)
    document = json.loads(labels.read_text())
    document["annotations"][0]["category_id"] ^= 7 ^ 3
    labels.write_text(json.dumps(document))
    foveate.report(detector, labels, tmp_path / "report.html")
    assert "where the label says" in (tmp_path / "report.html").read_text("utf-8")


def test_browser_escapes_class_names_and_sorts_tables(page, tmp_path):
    tables = [
        write_tag_dataset(tmp_path / str(seed), count, seed) for seed, count in enumerate((40, 24))
    ]
    for table in tables:
        rows = [line.split(",") for line in table.read_text().splitlines()]
        text = "".join(f'{name},"{tags}"\n' for name, tags in rows)
        table.write_text(text.replace("square", '<b>&""').replace("disc", CHINESE_NAME), "utf-8")
    tables[1].write_text(
        tables[1].read_text("utf-8").replace(f'002.png,"{CHINESE_NAME}"', "002.png,"), "utf-8"
    )
    model = foveate.train("tag", tables[0], out=tmp_path / "model", settings=TAG_SETTINGS)
    foveate.report(model, tables[1], report := tmp_path / "report.html")
    assert list_label_errors(report)[0] == "002.png"

    page.goto(report.as_uri())
    by_class = page.locator("table", has_text="By class")
    for expected in ([CHINESE_NAME, MARKUP_NAME], [MARKUP_NAME, CHINESE_NAME]):
        by_class.get_by_text("positives").click()
        assert by_class.locator("td:first-child").all_inner_texts() == expected
    assert page.locator("b").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert all(url.startswith(("file:", "data:")) for url in page.response_urls)
