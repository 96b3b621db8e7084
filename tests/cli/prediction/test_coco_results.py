"""COCO output holds all boxes, unless a threshold or a target is given."""

import json

import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import foveate


def compute_coco_ap(ground_truth_path, results_path):
    ground_truth = COCO()
    ground_truth.dataset = json.loads(ground_truth_path.read_text())
    for number, row in enumerate(ground_truth.dataset["annotations"], 1):
        row |= {"id": number, "area": row["bbox"][2] * row["bbox"][3]}
        row.setdefault("iscrowd", 0)
    ground_truth.createIndex()
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(str(results_path)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[0]


@pytest.mark.parametrize("task", ["detect", "dedupe"])
def test_pycocotools_computes_the_ap_of_eval(
    run_cli, models, predict_arguments, labels, dedupe_files, tmp_path, task
):
    data = [labels] if task == "detect" else [dedupe_files[0], "--candidates", dedupe_files[1]]
    metrics = json.loads(run_cli("eval", models[task], *data, "--json")[1])
    assert run_cli(*predict_arguments[task], "--out", tmp_path / "all.json")[0] == 0
    assert metrics["AP"] > 0.1
    ap = compute_coco_ap(data[0], tmp_path / "all.json")
    assert ap == pytest.approx(metrics["AP"], abs=1e-4)
    scores = [row["score"] for row in json.loads((tmp_path / "all.json").read_text())]
    assert min(scores) < metrics["threshold"]


@pytest.mark.parametrize("task", ["detect", "dedupe"])
def test_a_threshold_or_target_filters_the_results(
    run_cli, models, predict_arguments, tmp_path, task
):
    def predict_rows(*flags):
        run_cli(*predict_arguments[task], "--out", tmp_path / "out.json", "--overwrite", *flags)
        return json.loads((tmp_path / "out.json").read_text())

    rows = predict_rows()
    [threshold] = {
        *foveate.load(models[task]).with_thresholds(target_recall=0.5).thresholds.values()
    }
    expected = [row for row in rows if row["score"] >= threshold]
    assert 0 < len(expected) < len(rows)
    assert predict_rows("--target-recall", 0.5) == expected
    assert predict_rows("--threshold", threshold) == expected


def test_stdout_and_annotated_images_use_the_fitted_threshold(run_cli, predict_arguments, tmp_path):
    arguments = *predict_arguments["detect"], "--json", "--draw"
    expected = run_cli(*arguments, tmp_path / "a")[1]
    assert run_cli(*arguments, tmp_path / "b", "--out", tmp_path / "out.json")[1] == expected
    for path in (tmp_path / "a").iterdir():
        pixels = [Image.open(tmp_path / name / path.name).tobytes() for name in "ab"]
        assert pixels[0] == pixels[1]


def test_rejected_boxes_are_not_written_as_annotations(run_cli, predict_arguments, tmp_path):
    arguments = *predict_arguments["boxes"], "--json", "--out", tmp_path / "out.json", "--overwrite"
    for flags in ([], ["--threshold", 1]):
        lines = run_cli(*arguments, *flags)[1].splitlines()
        is_named = [bool(box["name"]) for line in lines for box in json.loads(line)["objects"]]
        rows = json.loads((tmp_path / "out.json").read_text())["annotations"]
        assert not all(is_named)
        assert len(rows) == sum(is_named)


def test_colliding_image_ids_are_rejected_before_predicting(run_cli, models, labels, tmp_path):
    images = labels.parent / "p1.png", models["detect"].parent / "inputs" / "p1.png"
    output = "--json", "--out", tmp_path / "out.json"
    assert run_cli("predict", models["detect"], *images, *output)[:2] == (2, "")
    assert not list(tmp_path.iterdir())
