import gc
import io
import pickle
import tempfile

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from PIL import Image
from tag_data import write_tag_dataset
from tiny_runs import draw_random_image
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from video_data import create_frames, write_video

import foveate
from foveate import FoveateError, ImageArray
from foveate.data.dataset import Box
from foveate.data.image import ImageLoader, read_upright_size
from foveate.data.image_scan import scan_images
from foveate.data.inputs import load_evaluation_split, load_training_splits
from foveate.data.read import open_dataset
from foveate.tasks.teacher.inputs import load_teacher_inputs

ARRAYS = [np.array(draw_random_image(seed)) for seed in range(3)]


def list_tags(dataset):
    return [sorted(sample.tags) for sample in dataset.samples]


def load_pixels(source, loader=None):
    return np.asarray((loader or ImageLoader()).load(source).image)


def test_stored_images_have_the_pixels_that_predict_sees():
    draw_random_image(0).save(jpeg := io.BytesIO(), "JPEG")
    transparent_image = draw_random_image(1).convert("RGBA")
    transparent_image.putalpha(Image.new("L", transparent_image.size, 0))
    images = [
        jpeg.getvalue(),
        transparent_image,
        draw_random_image(2).convert("CMYK"),
        ImageArray(ARRAYS[0], channel_order="bgr"),
        ARRAYS[1].transpose(2, 0, 1) / 255,
        ARRAYS[2][..., 0].astype(np.uint16) * 16,
        np.dstack([ARRAYS[0], ARRAYS[1]]).astype(np.float32),
    ]
    dataset = open_dataset([(image, "a") for image in images])
    for image, path in zip(images, dataset.paths, strict=True):
        np.testing.assert_array_equal(load_pixels(path), load_pixels(image))
        assert read_upright_size(pickle.loads(pickle.dumps(path))) == (96, 64)


def test_float_array_is_in_the_unit_of_a_deep_model():
    arrays = [array / 2550 for array in ARRAYS]
    training = open_dataset([(ImageArray(x, value_range="native"), "a") for x in arrays])
    loader = scan_images(training.paths).fit_image_loader(training.paths)
    [path] = open_dataset([(arrays[0], "a")], image_loader=loader).paths
    np.testing.assert_array_equal(load_pixels(path, loader), load_pixels(arrays[0], loader))
    assert load_pixels(path, loader).max() > 200


@pytest.mark.parametrize(
    ("data", "expected_tags"),
    [
        (zip(ARRAYS, ["a, b", "NA", "c"], strict=True), [["a, b"], ["NA"], ["c"]]),
        (zip(ARRAYS, [["b", "a"], set(), ("a",)], strict=True), [["a", "b"], [], ["a"]]),
        (zip(ARRAYS, torch.tensor([2, 0, 2]), strict=True), [["2"], ["0"], ["2"]]),
        ((np.stack(ARRAYS), np.array(["a", "b", "a"])), [["a"], ["b"], ["a"]]),
        (pd.DataFrame({"x": ARRAYS, "tags": [{"a", "b"}, [], ["a"]]}), [["a", "b"], [], ["a"]]),
        (pd.DataFrame({"x": ARRAYS, "a": [1, 0, 0], "b": [0, 0, 1]}), [["a"], [], ["b"]]),
        (pd.DataFrame({"x": ARRAYS, "label": pd.array(["a", None, "b"])}), [["a"], ["b"]]),
    ],
)
def test_labels_are_read(data, expected_tags):
    assert list_tags(open_dataset(data)) == expected_tags


def test_class_indices_take_the_names_of_a_torchvision_dataset(tmp_path):
    for seed, name in enumerate(["dog", "cat"]):
        (tmp_path / name).mkdir()
        draw_random_image(seed).save(tmp_path / name / "a.png")
    assert list_tags(open_dataset(ImageFolder(tmp_path))) == [["cat"], ["dog"]]


def test_data_frame_of_file_names_equals_its_csv_file(tmp_path, monkeypatch):
    labels = write_tag_dataset(tmp_path / "photos", 8)
    frame, expected = pd.read_csv(labels), open_dataset(labels)
    assert open_dataset(frame, images=labels.parent).samples == expected.samples
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FoveateError):  # The working directory is not searched.
        open_dataset(frame)
    frame["image"] = "photos/" + frame["image"]
    assert list_tags(open_dataset(frame)) == list_tags(expected)


def test_boxes_are_read_from_targets_and_from_rows():
    target = {"boxes": torch.tensor([[1, 2, 30, 40], [50, 8, 90, 60]]), "labels": ["a", "b"]}
    frame = pd.DataFrame(target["boxes"].numpy(), columns=["xmin", "ymin", "xmax", "ymax"])
    frame = frame.assign(image=[ARRAYS[0], ARRAYS[0].copy()], label=target["labels"])
    for data in ([(ARRAYS[0], target)], frame):
        [sample] = open_dataset(data).samples
        assert sample.boxes == (Box("a", (1, 2, 30, 40)), Box("b", (50, 8, 90, 60)))


XYWH_BOXES = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(64, 96))


@pytest.mark.parametrize(
    ("data", "expected_text"),
    [
        (None, "NoneType"),
        ([], "no labels"),
        (ARRAYS, "(64, 96, 3)"),
        ([(ARRAYS[0], None)], "label 0"),
        ([(ARRAYS[0], np.array([0, 1, 1]))], "(3,) and dtype int64"),
        ([(ARRAYS[0], "a"), (ARRAYS[1] - 0.5, "a")], "image 1, array of shape (64, 96, 3)"),
        ((np.stack(ARRAYS), ["a", "b"]), "3 images"),
        ([(ARRAYS[0], {"boxes": np.zeros((1, 5)), "labels": [0]})], "(1, 5)"),
        ([(ARRAYS[0], {"boxes": XYWH_BOXES, "labels": [0]})], "XYWH"),
        (pd.DataFrame({"left": ARRAYS, "right": ARRAYS, "label": [*"abc"]}), "left, right"),
        (pd.DataFrame(), "(0, 0)"),
    ],
)
def test_ambiguous_data_is_rejected(data, expected_text):
    with pytest.raises(FoveateError) as raised:
        open_dataset(data)
    assert expected_text in str(raised.value)


def test_check_reports_a_corrupt_image():
    result = foveate.check([*zip(ARRAYS, "aab", strict=True), (b"corrupt", "b")])
    assert result.counts.image_count == 4
    assert "memory/000003" in str(result.to_json()["problems"])


def test_validation_images_do_not_collide_with_training_images():
    training, validation = [(ARRAYS[0], "a")], iter([(ARRAYS[1], "a")])
    splits = load_training_splits(training, validation, None, None, "")
    assert splits.training.paths != splits.validation.paths


def test_iterator_without_groups_is_evaluated_by_a_grouped_model():
    dataset, _ = load_evaluation_split(zip(ARRAYS, "abc", strict=True), None, "site")
    assert len(dataset) == 3


def test_snapshots_have_no_file_name_and_are_released(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    descriptor_count = psutil.Process().num_fds()
    dataset = open_dataset([(ARRAYS[0], "a")])
    assert not list(tmp_path.iterdir())
    del dataset
    gc.collect()
    assert psutil.Process().num_fds() == descriptor_count


@pytest.mark.parametrize(
    "convert_pairs", [iter, lambda pairs: pd.DataFrame(pairs, columns=["image", "tags"])]
)
def test_each_video_frame_is_a_sample(tmp_path, convert_pairs):
    frames = list(foveate.read_video(write_video(tmp_path / "a.mp4", create_frames(3))))
    dataset = open_dataset(convert_pairs(zip(frames, "abc", strict=True)))
    assert list_tags(dataset) == [["a"], ["b"], ["c"]]
    for path, frame in zip(dataset.paths, frames, strict=True):
        np.testing.assert_array_equal(load_pixels(path), load_pixels(frame))


def test_each_unlabeled_video_frame_is_a_sample(tmp_path):
    frames = list(foveate.read_video(write_video(tmp_path / "a.mp4", create_frames(3))))
    _, dataset = load_teacher_inputs(frames, None, ["a"], None, None, "")
    for path, frame in zip(dataset.paths, frames, strict=True):
        np.testing.assert_array_equal(load_pixels(path), load_pixels(frame))
