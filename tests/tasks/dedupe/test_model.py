import gzip
import json
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import supervision
import torch
from dedupe_data import DEDUPE_SETTINGS, create_coco_documents, write_coco, write_json, write_yolo
from PIL import Image, ImageDraw

import foveate
from foveate import FoveateError

# An object, a second object at IoU 0.75, a duplicate at 0.6, itself as a kite, and a tie inside it.
CORNERS = np.float32([[20, 90], [35, 90], [20, 116], [20, 90], [55, 125], [21, 90]])
BOXES = np.hstack([CORNERS, CORNERS + np.float32([[105, 105]] * 4 + [[26, 52], [105, 105]])])
SCORES, LABELS = np.array([0.9, 0.87, 0.85, 0.88, 0.8, 0.8]), np.array([1, 1, 1, 90, 7, 1])
ONE_STEP = {"training": {"epochs": 1, "min_epoch_steps": 1}}


def test_overlapping_objects_are_kept_and_duplicates_removed(deduper):
    kept = deduper(BOXES, SCORES, LABELS)
    assert sorted(kept.indices) == [0, 1, 4]
    assert (kept.labels == LABELS[kept.indices]).all()
    assert np.abs(kept.boxes - BOXES[kept.indices]).max() < 5


def test_network_outperforms_tuned_rules_on_test_images(deduper, files):
    metrics = deduper.evaluate(files[0], candidates=files[1]).to_json()
    network, *rules = (metrics["methods"][m] for m in ("network", "nms", "soft-nms", "voting"))
    assert metrics["method"] == "network"
    assert network["AP"] > 0.03 + max(rule["AP"] for rule in rules)
    assert network["misses"] + network["duplicates"] < rules[0]["misses"] + rules[0]["duplicates"]


def test_network_with_lower_ap_is_not_selected(tmp_path, capsys):
    ground_truth, candidates = write_coco(tmp_path, 30)
    divergent = {"training": {"epochs": 1, "min_epoch_steps": 2, "learning_rate": 30.0}}
    foveate.train(
        "dedupe", ground_truth, candidates=candidates, out=tmp_path / "model", settings=divergent
    )
    model = foveate.load(tmp_path / "model")
    metrics = model.evaluate_validation().to_json()
    assert metrics["pictures"] == 30
    assert metrics["AP"] == max(method["AP"] for method in metrics["methods"].values())
    assert model.network is None
    assert f"Selected {model.nms_comparison.selected.rule}" in capsys.readouterr().err
    assert 0 in model(BOXES, SCORES, LABELS).indices


def test_tensor_inputs_return_tensors_and_are_not_modified(deduper):
    inputs = [torch.tensor(part) for part in (BOXES, SCORES, LABELS)]
    kept = deduper(*inputs)
    assert torch.equal(kept.scores, torch.from_numpy(deduper(BOXES, SCORES, LABELS).scores))
    assert all(map(np.array_equal, inputs, (BOXES, SCORES, LABELS)))
    assert deduper([], [], []).boxes.shape == (0, 4)


def test_supervision_detections_keep_their_other_data(deduper):
    candidates = supervision.Detections(BOXES, None, SCORES, LABELS, data={"row": np.arange(6)})
    kept = deduper.filter(candidates)
    assert sorted(kept.data["row"]) == [0, 1, 4]
    assert np.array_equal(kept.confidence, deduper(BOXES, SCORES, LABELS).scores)
    assert np.array_equal(candidates.xyxy, BOXES)
    assert not len(deduper.filter(supervision.Detections.empty()))


def test_unknown_classes_are_deduplicated_separately(deduper):
    boxes = np.vstack([BOXES[[0, 2, 5]], BOXES[[0, 2, 5]] + 300])
    kept = deduper(boxes, np.tile([0.9, 0.85, 0.8], 2), np.repeat([555, -3], 3))
    assert sorted(zip(kept.indices, kept.labels, strict=True)) == [(0, 555), (3, -3)]


@pytest.mark.parametrize(
    ("boxes", "scores", "message"),
    [
        ([[0, 0, 5, 5], [9, 9, 3, 3]], [0.5, 0.5], "candidate 1"),
        ([[0, 0, 5, np.nan]], [0.5], "candidate 0"),
        ([[0, 0, 5, 5]], [7.0], "the score 7"),
        ([[[0, 0, 5, 5]]], [[0.5]], "shapes"),
    ],
)
def test_invalid_arrays_are_rejected(deduper, boxes, scores, message):
    with pytest.raises(FoveateError, match=message):
        deduper(boxes, scores)


def test_non_integer_labels_are_rejected(deduper):
    with pytest.raises(FoveateError, match="not integers"):
        deduper(BOXES, SCORES, SCORES)


def test_omitted_labels_are_an_unknown_class(deduper):
    class_id_map = deduper.class_id_map._replace(names={0: "kite"})
    unlabeled = replace(deduper, class_id_map=class_id_map)(BOXES, SCORES, threshold=0)
    assert np.array_equal(unlabeled.scores, deduper(BOXES, SCORES, [555] * 6, threshold=0).scores)


def test_model_can_be_pickled_after_a_call(deduper):
    kept = deduper(BOXES, SCORES, LABELS)
    copy = pickle.loads(pickle.dumps(deduper))
    assert np.array_equal(copy(BOXES, SCORES, LABELS).scores, kept.scores)


def test_predict_command_matches_python_call(run_cli, deduper, deduper_directory, files, tmp_path):
    out = tmp_path / "kept.json.gz"
    status, *_ = run_cli(
        "predict", deduper_directory, "--candidates", files[1], "--images", files[0], "--out", out
    )
    written = [row for row in json.loads(gzip.decompress(out.read_bytes())) if row["image_id"] == 3]
    candidates = [row for row in json.loads(files[1].read_text()) if row["image_id"] == 3]
    boxes = np.array([row["bbox"] for row in candidates])
    boxes[:, 2:] += boxes[:, :2]
    columns = ([row[key] for row in candidates] for key in ("score", "category_id"))
    kept = deduper(boxes, *columns, threshold=0)
    assert status == 0
    assert [row["category_id"] for row in written] == kept.labels.tolist()
    assert [row["score"] for row in written] == pytest.approx(kept.scores, abs=1e-4)
    assert written[0]["bbox"][2] == pytest.approx(kept.boxes[0, 2] - kept.boxes[0, 0], abs=0.01)
    assert not deduper.predict_candidates(files[1], threshold=1)


def test_predict_replaces_neither_its_input_nor_labels(run_cli, deduper_directory, files):
    before = [labels_path.read_bytes() for labels_path in files]
    for out in files:
        assert run_cli("predict", deduper_directory, "--candidates", files[1], "--out", out)[0] == 2
    assert [labels_path.read_bytes() for labels_path in files] == before


def test_eval_prints_the_selected_method_beside_nms(run_cli, deduper_directory, files):
    status, stdout, stderr = run_cli("eval", deduper_directory, files[0], "--candidates", files[1])
    assert status == 0
    assert all(text in stdout for text in ("the network (selected)", "NMS at", "misses"))
    assert "1 = person, 7 = tie, 90 = kite" in stderr


def test_yolo_candidates_become_coco_results_in_pixels(tmp_path):
    ground_truth, results = create_coco_documents(12)
    labels_path, directory = (
        write_json(tmp_path / "truth.json", ground_truth),
        write_yolo(tmp_path / "raw", ground_truth, results),
    )
    settings = {"removal.method": "nms"}
    model = foveate.train(
        "dedupe", labels_path, candidates=directory, out=tmp_path / "m", settings=settings
    )
    first = model.predict_candidates(directory, labels_path)[0]
    best = max((row for row in results if row["image_id"] == 1), key=lambda row: row["score"])
    assert (first["image_id"], first["bbox"]) == (1, pytest.approx(best["bbox"], abs=1e-3))
    with pytest.raises(FoveateError, match="--images"):
        model.predict_candidates(directory)


def test_candidates_flag_is_required_for_dedupe_only(
    run_cli, deduper_directory, files, tag_labels, tmp_path
):
    for arguments in (
        ["train", "dedupe", files[0], "--out", tmp_path],
        ["train", "tag", tag_labels, "--candidates", files[1], "--out", tmp_path],
        ["predict", deduper_directory, tag_labels.parent],
        ["eval", deduper_directory, files[0]],
    ):
        status, _, error = run_cli(*arguments)
        assert (status, "--candidates" in error) == (2, True)


def test_a_recall_target_lowers_the_threshold(deduper):
    strict, lenient = (deduper.with_thresholds(target_recall=recall) for recall in (0.3, 1.0))
    assert lenient.thresholds["tie"] < strict.thresholds["tie"]
    assert 0.3 <= strict.evaluate_validation().to_json()["recall"] < 0.4


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_training_is_deterministic(preset, tmp_path):
    ground_truth, candidates = write_coco(tmp_path, 12)
    settings = ONE_STEP | {"removal.method": "network"}
    for name in "ab":
        foveate.train(
            "dedupe",
            ground_truth,
            candidates=candidates,
            out=tmp_path / name,
            preset=preset,
            settings=settings,
        )
    assert (tmp_path / "a/model.json").read_text() == (tmp_path / "b/model.json").read_text()


def test_appearance_separates_otherwise_identical_candidates(tmp_path):
    generator, (ground_truth, _), results = random.Random(0), create_coco_documents(0), []
    for index in range(80):
        object_box, background_box = generator.sample([[8, 40, 48, 48], [72, 40, 48, 48]], 2)
        image = Image.new("RGB", (128, 128), (index, 128, 128))
        ImageDraw.Draw(image).ellipse([*object_box[:2], object_box[0] + 48, 88], "red")
        image.save(tmp_path / f"{index}.png")
        row = {"image_id": index, "category_id": 1}
        ground_truth["images"].append({"id": index, "file_name": f"{index}.png"})
        ground_truth["annotations"].append(row | {"bbox": object_box})
        results += [
            row | {"bbox": b, "score": generator.uniform(0.5, 0.7)}
            for b in (object_box, background_box)
        ]
    labels_path, candidates = (
        write_json(tmp_path / "truth.json", ground_truth),
        write_json(tmp_path / "raw.json", results),
    )
    backbone = {"name": "resnet18.a1_in1k", "sizes": [64], "stride": 8}
    settings = DEDUPE_SETTINGS | {"appearance": True, "backbone": backbone}
    foveate.train(
        "dedupe", labels_path, candidates=candidates, out=tmp_path / "model", settings=settings
    )
    model = foveate.load(tmp_path / "model")
    kept = model.predict_candidates(candidates, tmp_path)
    expected_x = [row["bbox"][0] for row in ground_truth["annotations"]]
    assert [row["bbox"][0] for row in kept] == pytest.approx(expected_x, abs=4)
    with pytest.raises(FoveateError, match="--images"):
        model.predict_candidates(candidates)
    boxes = np.float32([[8, 40, 56, 88], [72, 40, 120, 88]])
    single = model(boxes, [0.6, 0.6], [1, 1], picture=tmp_path / "0.png")
    assert single.boxes[:, 0].tolist() == pytest.approx(expected_x[:1], abs=4)
    assert model.evaluate(labels_path, candidates=candidates).to_json()["AP50"] > 0.95


@pytest.mark.parametrize(("small_set", "held_out_count"), [(600, 20), (0, 2)])
def test_small_set_is_cross_validated(small_set, held_out_count, tmp_path):
    ground_truth, candidates = write_coco(tmp_path, 20)
    settings = {"fold_count": 4, "removal.method": "network", "training.small_set": small_set}
    model = foveate.train(
        "dedupe",
        ground_truth,
        candidates=candidates,
        out=tmp_path / "model",
        settings=ONE_STEP | settings,
    )
    assert model.evaluate_validation().to_json()["pictures"] == held_out_count
    assert len(model.history) == (5 if small_set else 1)
