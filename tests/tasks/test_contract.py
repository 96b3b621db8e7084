"""What every task in the registry guarantees, on every device.

A prediction is compared as a JSON record for each image. For a task that takes candidates, the
record has the kept boxes under `objects`, as a detector's has.
"""

import copy
import json
import random
from itertools import pairwise

import classify_data
import dedupe_data
import detect_data
import numpy as np
import onnxruntime
import pytest
import tag_data
import torch
from doc_examples import read_examples
from PIL import Image
from saved_predictions import flatten_json
from tiny_runs import IMAGE_TASKS, TASKS, read_manifest, read_weights

import foveate
from foveate.engine.predictor import PredictionFailure
from foveate.errors import UnreadableImageError

CANDIDATE_TASKS = [task for task in TASKS if task not in IMAGE_TASKS]
IMAGE_COUNT = 10


@pytest.fixture(params=TASKS)
def task(request):
    return request.param


@pytest.fixture
def model(task, device, get_trained_model):
    return get_trained_model(task, device).model


@pytest.fixture
def inputs(task, tmp_path):
    """New images of several shapes, or each image's candidates as the model's keyword arguments.

    The blended images have scores near the thresholds, which exposes small differences.
    """
    generator, directory = random.Random(5), tmp_path / "inputs"
    if task in CANDIDATE_TASKS:
        return [
            convert_candidates(dedupe_data.create_image_boxes(generator)[1])
            for _ in range(IMAGE_COUNT)
        ]
    if task == "tag":
        tag_data.write_tag_dataset(directory, IMAGE_COUNT, seed=5)
    elif task == "classify":
        classify_data.write_classify_dataset(
            directory, dict.fromkeys(classify_data.CLASS_NAMES[:3], 3), seed=5
        )
    else:
        detect_data.write_detect_dataset(directory, IMAGE_COUNT, seed=5)
    paths = sorted(directory.rglob("*.png"))
    for index, (first, second) in enumerate(pairwise(map(Image.open, paths[1::2]))):
        blended = Image.blend(first.resize((150, 100)), second.resize((150, 100)), 0.45)
        blended.save(directory / f"blended-{index}.png")
    return sorted(directory.rglob("*.png"))


def convert_candidates(rows):
    labels, boxes, scores = zip(*rows, strict=True)
    boxes = np.float32(boxes).reshape(-1, 2, 2).cumsum(1).reshape(-1, 4)
    return {"boxes": boxes, "scores": np.float32(scores), "labels": np.int64(labels)}


def convert_to_xywh(box):
    x1, y1, x2, y2 = map(float, box)
    return [x1, y1, x2 - x1, y2 - y1]


def create_record(boxes, scores, labels):
    rows = zip(*(np.asarray(column).tolist() for column in (boxes, scores, labels)), strict=True)
    return {
        "objects": [
            {"name": dedupe_data.CATEGORY_NAMES[i], "score": s, "box": b} for b, s, i in rows
        ]
    }


def write_candidates(path, inputs):
    rows = [
        {"image_id": index, "category_id": int(i), "score": float(s), "bbox": convert_to_xywh(b)}
        for index, arrays in enumerate(inputs)
        for b, s, i in zip(*arrays.values(), strict=True)
    ]
    return dedupe_data.write_json(path, rows)


def predict_single(model, item):
    if model.task in CANDIDATE_TASKS:
        return create_record(*model(**item)[:3])
    return model.predict(item).to_json()


def predict_batch(model, inputs, directory):
    if model.task in IMAGE_TASKS:
        return [result.to_json() for result in model.predict(inputs)]
    records = [{"objects": []} for _ in inputs]
    for row in model.predict_candidates(write_candidates(directory / "candidates.json", inputs)):
        x, y, width, height = row["bbox"]
        record = create_record(
            [[x, y, x + width, y + height]], [row["score"]], [row["category_id"]]
        )
        records[row["image_id"]]["objects"] += record["objects"]
    return records


def assert_records_close(actual, expected, tolerance):
    assert flatten_json(actual) == {
        key: pytest.approx(value, abs=tolerance, rel=tolerance)
        if isinstance(value, float)
        else value
        for key, value in flatten_json(expected).items()
    }


def write_predictions_as_labels(model, inputs, records, directory):
    """Return the label file and the options of `evaluate`."""
    if "objects" not in records[0]:
        rows = [["image", *model.classes]]
        for record in records:
            if model.task == "tag":
                names = {label["name"] for label in record["labels"]}
            else:
                names = {max(record["scores"], key=record["scores"].get)}
            rows.append([record["image"], *(str(int(name in names)) for name in model.classes)])
        (directory / "predicted.csv").write_text("\n".join(map(",".join, rows)))
        return directory / "predicted.csv", {}
    options, class_ids = {}, {name: index for index, name in enumerate(model.classes)}
    if model.task in CANDIDATE_TASKS:
        options = {"candidates": write_candidates(directory / "candidates.json", inputs)}
        class_ids = {name: class_id for class_id, name in dedupe_data.CATEGORY_NAMES.items()}
    document = {"images": [], "annotations": []}
    document["categories"] = [{"id": i, "name": name} for name, i in class_ids.items()]
    for index, record in enumerate(records):
        size = {"width": record.get("width", 1000), "height": record.get("height", 800)}
        name = record.get("image", f"{index}.jpg")
        document["images"].append({"id": index, "file_name": name, **size})
        document["annotations"] += [
            {
                "image_id": index,
                "category_id": class_ids[x["name"]],
                "bbox": convert_to_xywh(x["box"]),
            }
            for x in record["objects"]
        ]
    return dedupe_data.write_json(directory / "predicted.json", document), options


def test_batch_equals_single_images_in_any_order(task, model, inputs, device, tmp_path):
    tolerance = 2e-3 if task in ("classify", "detect") or device.type == "cuda" else 1e-4
    expected = [predict_single(model, item) for item in inputs]
    assert any(record.get("scores") or record["objects"] for record in expected)
    assert_records_close(predict_batch(model, inputs, tmp_path), expected, tolerance)
    assert_records_close(predict_batch(model, inputs[::-1], tmp_path), expected[::-1], tolerance)


def test_evaluation_scores_what_predict_returns(task, model, inputs, tmp_path):
    """With the predictions as the ground truth, any difference lowers a metric."""
    records = predict_batch(model, inputs, tmp_path)
    labels, options = write_predictions_as_labels(model, inputs, records, tmp_path)
    evaluation = model.evaluate(labels, **options)
    if task == "tag":
        metrics = [evaluation.mean_ap, evaluation.at_thresholds["OF1"]]
    elif task == "classify":
        metrics = [evaluation.headline()["accuracy"]]
    else:
        metrics = [evaluation.headline()["AP"]]
    assert metrics == pytest.approx([1] * len(metrics))


def test_loaded_model_equals_the_trained_one(
    task, model, inputs, device, get_trained_model, tmp_path
):
    expected = predict_batch(model, inputs, tmp_path)
    loaded = foveate.load(get_trained_model(task, device).directory, device=device)
    loaded.save(tmp_path / "copy")
    for other in (loaded, foveate.load(tmp_path / "copy", device=device)):
        assert predict_batch(other, inputs, tmp_path) == expected
        for name in ("task", "classes", "thresholds", "settings", "history"):
            assert getattr(other, name) == getattr(model, name)
        assert other.evaluate_validation().headline() == model.evaluate_validation().headline()


def test_exported_file_equals_predict(task, device, get_trained_model, inputs, tmp_path):
    """The file is run as the manual shows, with no Foveate code."""
    directory, onnx_path = get_trained_model(task, device).directory, tmp_path / "model.onnx"
    assert foveate.export(get_trained_model(task, device).model, onnx_path) < 0.01
    model, session = foveate.load(directory, device="cpu"), onnxruntime.InferenceSession(onnx_path)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["task"], tuple(metadata["classes"])) == (task, model.classes)
    assert metadata["thresholds"] == [model.thresholds[name] for name in model.classes]
    exec(read_examples("export.md")[0], recipe := {})
    # A file that takes boxes prefixes its outputs, since they cannot have the inputs' names.
    names = [output.name.removeprefix("kept_") for output in session.get_outputs()]
    for item in inputs:
        expected, feeds, scale = predict_single(model, item), item, 1
        if task in IMAGE_TASKS:
            feeds = {"pictures": recipe["read_pixels"](item, metadata["preprocessing"])[None]}
            scale = [expected["width"], expected["height"]] * 2
        outputs = dict(zip(names, session.run(None, feeds), strict=True))
        if "scores" in expected:
            expected_scores = [expected["scores"][name] for name in model.classes]
            np.testing.assert_allclose(outputs["scores"][0], expected_scores, atol=0.01)
            continue
        boxes, scores, labels = (outputs[x][outputs["kept"]] for x in ("boxes", "scores", "labels"))
        class_names = model.classes if task in IMAGE_TASKS else dedupe_data.CATEGORY_NAMES
        objects = expected["objects"]
        assert [class_names[label] for label in labels] == [x["name"] for x in objects]
        np.testing.assert_allclose(scores, [x["score"] for x in objects], atol=0.01)
        expected_boxes = np.reshape([x["box"] for x in objects], (-1, 4))
        np.testing.assert_allclose(boxes * scale, expected_boxes, atol=0.1)


def test_run_interrupted_at_every_checkpoint_resumes_to_the_same_model(
    task, device, get_tiny_run, interrupt_training, tmp_path
):
    arguments, directory, expected = get_tiny_run(task, device)
    arguments = arguments | {"out": tmp_path / "model", "resume": True}
    epoch_count = sum(map(len, expected.history.values()))
    assert epoch_count > 1
    for _ in range(epoch_count):
        with interrupt_training():
            foveate.train(**arguments)
    foveate.train(**arguments)
    assert read_weights(tmp_path / "model") == read_weights(directory)
    assert read_manifest(tmp_path / "model") == read_manifest(directory)


def test_files_and_random_state_are_unchanged(task, device, get_tiny_run, inputs, tmp_path):
    def read_state():
        files = {path: path.is_file() and path.read_bytes() for path in data_directory.rglob("*")}
        states = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
        numpy_state = np.random.get_state()
        random_states = random.getstate(), numpy_state[1].tolist(), numpy_state[2]
        return files, random_states, [state.tolist() for state in states]

    arguments, directory, _ = get_tiny_run(task, device)
    data_directory = directory.with_name("data")
    torch.manual_seed(123)  # The cached run was trained from another state.
    expected = read_state()
    foveate.train(**arguments, out=tmp_path / "model")
    model = foveate.load(tmp_path / "model", device=device)
    predict_batch(model, inputs[:2], tmp_path)
    model.evaluate(arguments["data"], candidates=arguments.get("candidates"))
    assert read_state() == expected
    assert read_weights(tmp_path / "model") == read_weights(directory)


def test_input_arrays_are_unchanged(task, model, inputs):
    item = np.array(Image.open(inputs[1])) if task in IMAGE_TASKS else inputs[1]
    original = copy.deepcopy(item)
    predict_single(model, item)
    np.testing.assert_equal(item, original)


@pytest.mark.parametrize("task", IMAGE_TASKS)
def test_empty_list_gives_no_results(model):
    assert list(model.predict([])) == []


@pytest.mark.parametrize("task", IMAGE_TASKS)
def test_unreadable_image_raises_alone_and_is_a_failure_in_a_batch(model, inputs, tmp_path):
    truncated, empty, missing = (
        tmp_path / f"{name}.png" for name in ("truncated", "empty", "none")
    )
    truncated.write_bytes(inputs[1].read_bytes()[:200])
    empty.touch()
    for path in (truncated, empty, missing):
        with pytest.raises(UnreadableImageError) as raised:
            model.predict(path)
        assert str(raised.value.subject) == str(path)
    with Image.open(truncated) as lazy_image:
        *failures, result = model.predict([truncated, empty, missing, lazy_image, inputs[1]])
    assert [type(failure) for failure in failures] == [PredictionFailure] * 4
    assert [failure.image for failure in failures[:3]] == [str(truncated), str(empty), str(missing)]
    assert result.to_json() == predict_single(model, inputs[1])


@pytest.mark.parametrize("task", CANDIDATE_TASKS)
def test_no_candidates_give_no_objects(model, inputs):
    empty = {name: array[:0] for name, array in inputs[0].items()}
    assert predict_single(model, empty) == {"objects": []}


@pytest.mark.parametrize("task", CANDIDATE_TASKS)
def test_unreadable_candidate_file_is_rejected(model, tmp_path):
    (path := tmp_path / "candidates.json").write_text('[{"image_id": ')
    with pytest.raises(foveate.FoveateError) as raised:
        model.predict_candidates(path)
    assert raised.value.subject == path
