import json

import pytest
from PIL import ExifTags, Image, ImageOps

from foveate.data.checks.boxes import align_boxes_to_images, find_box_problems
from foveate.data.read import read_dataset

STORED_ONLY, UPRIGHT_ONLY, FITS_BOTH = (25, 2, 38, 8), (2, 25, 8, 38), (1, 2, 6, 9)


@pytest.fixture
def write_dataset(tmp_path):
    """Write 40x20 images from (orientation, box) pairs, with labels that declare 40x20."""

    def write(*entries):
        images, annotations = [], []
        for index, (orientation, (x1, y1, x2, y2)) in enumerate(entries):
            image, exif = Image.new("L", (40, 20)), Image.Exif()
            image.paste(255, (x1, y1, x2, y2))
            exif[ExifTags.Base.Orientation] = orientation
            image.save(tmp_path / f"{index}.png", exif=exif)
            images.append({"id": index, "file_name": f"{index}.png", "width": 40, "height": 20})
            bbox = [x1, y1, x2 - x1, y2 - y1]
            annotations.append({"image_id": index, "category_id": 1, "bbox": bbox})
        labels = {"images": images, "annotations": annotations}
        labels["categories"] = [{"id": 1, "name": "nut"}]
        (tmp_path / "labels.json").write_text(json.dumps(labels))
        return read_dataset(tmp_path)

    return write


def get_problem_kinds(dataset):
    return {problem.kind: len(problem.subjects) for problem in find_box_problems(dataset)}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_stored_frame_boxes_follow_the_pixels(write_dataset, orientation):
    dataset = write_dataset((6, STORED_ONLY), (orientation, FITS_BOTH))
    # The subset lacks the image that shows which frame the labels use.
    (sample,) = align_boxes_to_images(dataset.with_samples(dataset.samples[1:])).samples
    with Image.open(sample.path) as image:
        assert sample.boxes[0].xyxy == ImageOps.exif_transpose(image).getbbox()
    assert get_problem_kinds(dataset) == {"exif-transformed": 1 + (orientation > 1)}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_upright_frame_boxes_are_unchanged(write_dataset, orientation):
    dataset = write_dataset((8, UPRIGHT_ONLY), (orientation, FITS_BOTH))
    corners = [sample.boxes[0].xyxy for sample in align_boxes_to_images(dataset).samples]
    assert (corners, get_problem_kinds(dataset)) == ([UPRIGHT_ONLY, FITS_BOTH], {})


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([(3, FITS_BOTH), (2, FITS_BOTH)], {"exif-unverified": 2}),
        ([(3, FITS_BOTH), (6, FITS_BOTH)], {"turned": 2}),
        (
            [(6, STORED_ONLY), (6, UPRIGHT_ONLY), (3, FITS_BOTH)],
            {"exif-transformed": 1, "turned": 1},
        ),
    ],
)
def test_undecidable_frames_are_reported(write_dataset, entries, expected):
    assert get_problem_kinds(write_dataset(*entries)) == expected
