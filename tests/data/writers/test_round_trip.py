"""Reading what was written gives the same data set, up to what the format cannot store."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

import foveate
from foveate.data.dataset import Box, Dataset, Sample
from foveate.data.read import read_dataset

CLASS_NAMES = [
    *("cat", "Cat", "traffic light", "no", "007", "1e3", "train", "width", "猫", "crème"),
    *("=1+1", "-5", "@home", "a|b", "a, b", "a;b", "[x]", "<b>&amp;", "a: b #c", '"it\'s"'),
    *("NA", "nan", "None", "0", "1", "1.0", "image", "split", "error", "is_valid", "test", "{x}"),
]
IMAGE_NAMES = [
    *("a.jpg", "a.png", "A.jpg", "left/a.jpg", "right/a.jpg", "deep/left/a.jpg", "left_a.jpg"),
    *("a.jpg.png", "v1.2.jpg", "two words.jpg", "two_words.jpg", " b.jpg", "=c.jpg", "é&<.jpg"),
    *("classes.jpg", "train.jpg", "images/d.jpg", "12.jpg"),
]
OUTPUTS = [("coco", "out"), ("coco", "out.json"), ("yolo", "out"), ("voc", "out")]
OUTPUTS += [("csv", "out"), ("csv", "out.csv")]
SIZE = (64, 48)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Images whose bytes identify them, whatever the names of their copies."""
    directory = tmp_path_factory.mktemp("source")
    for index, name in enumerate(IMAGE_NAMES):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation = (1, 1, 3, 6)[index % 4]
        stored_size = SIZE[::-1] if orientation == 6 else SIZE
        Image.new("RGB", stored_size, (12 * index, 0, 0)).save(directory / name, exif=exif)
    return directory


@st.composite
def draw_box(draw, classes):
    x1, y1 = (draw(st.integers(0, 8 * (length - 4))) / 8 for length in SIZE)
    x2 = draw(st.integers(int(8 * x1) + 24, 8 * SIZE[0])) / 8
    y2 = draw(st.integers(int(8 * y1) + 24, 8 * SIZE[1])) / 8
    flags = draw(st.booleans()), draw(st.booleans())
    return Box(draw(st.sampled_from(classes)), (x1, y1, x2, y2), *flags)


@st.composite
def draw_dataset(draw, directory, has_boxes):
    classes = draw(st.lists(st.sampled_from(CLASS_NAMES), min_size=1, max_size=4, unique=True))
    names = draw(st.lists(st.sampled_from(IMAGE_NAMES), min_size=2, max_size=6, unique=True))
    has_splits = draw(st.booleans())
    samples = []
    for index, name in enumerate(names):
        split = ("train", "val")[index] if index < 2 else draw(st.sampled_from(["train", "test"]))
        sample = Sample(
            directory / name, splits=frozenset([split] if has_splits else []), size=SIZE
        )
        minimum = int(index == 0)  # Readers reject a data set without any label.
        if has_boxes:
            boxes = st.lists(
                draw_box(classes), min_size=minimum, max_size=3, unique_by=round_corners
            )
            boxes = tuple(draw(boxes))
            tags = frozenset(box.class_name for box in boxes if not box.difficult)
            unknown = frozenset(box.class_name for box in boxes) - tags
            samples.append(replace(sample, tags=tags, unknown_tags=unknown, boxes=boxes))
        else:
            tags = draw(st.frozensets(st.sampled_from(classes), min_size=minimum))
            samples.append(replace(sample, tags=tags))
    return Dataset(directory, "generated", tuple(classes), tuple(samples))


def round_corners(box):
    return tuple(round(value, 3) for value in box.xyxy)


def get_storable_labels(sample, format):
    """The labels of `sample` that `format` stores."""
    if sample.boxes is None and format == "csv":
        return sample.tags
    boxes = sample.boxes or [Box(name, (0, 0, *SIZE)) for name in sorted(sample.tags)]
    has_difficult, has_crowd = format in ("voc", "csv"), format in ("coco", "csv")
    return [
        (
            box.class_name,
            round_corners(box),
            box.difficult and has_difficult,
            box.crowd and has_crowd,
        )
        for box in boxes
    ]


@pytest.mark.parametrize("has_boxes", [True, False], ids=["boxes", "tags"])
@pytest.mark.parametrize(("format", "output_name"), OUTPUTS)
@seed(15)
@settings(max_examples=40, deadline=None, database=None)
@given(data=st.data())
def test_reading_output_restores_dataset(image_directory, format, output_name, has_boxes, data):
    dataset = data.draw(draw_dataset(image_directory, has_boxes))
    with tempfile.TemporaryDirectory() as directory:
        result = foveate.convert(dataset, format, Path(directory, output_name))
        restored = read_dataset(result.path)
        actual = {sample.path.read_bytes(): sample for sample in restored.samples}
    assert len(restored) == result.image_count == len(dataset)

    loses_splits = output_name == "out.json" and any(sample.splits for sample in dataset.samples)
    assert ("splits" in result.losses) == loses_splits
    for expected in dataset.samples:
        sample = actual[expected.path.read_bytes()]
        assert get_storable_labels(sample, format) == get_storable_labels(expected, format)
        if expected.splits or format in ("coco", "csv"):
            assert sample.splits == (frozenset() if loses_splits else expected.splits)
        else:  # YOLO and VOC require a split.
            assert sample.splits == {"train" if format == "yolo" else "trainval"}

    if format in ("coco", "yolo"):
        assert restored.classes == dataset.classes
    else:
        kept = [name for name in dataset.classes if name in restored.classes]
        assert sorted(kept) == sorted(restored.classes)
        assert result.losses.get("unused_classes", 0) == len(dataset.classes) - len(kept)
        assert "class_order" in result.losses or tuple(kept) == restored.classes
