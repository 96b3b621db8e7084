"""Label Studio's full and flat exports."""

import json

import pytest
from label_files import (
    THREE_IMAGES,
    assert_rejected,
    format_csv,
    get_boxes,
    get_tags,
    has_diagnostic,
)
from PIL import ExifTags, Image

from foveate.data.read import ReadOptions, read_dataset
from foveate.errors import FoveateError


def make_task(url, *results, **fields):
    return {"data": {"image": url}, "annotations": [{"result": results} | fields]}


def make_region(type="rectanglelabels", id=None, **value):
    return {"type": type, "id": id, "original_width": 40, "original_height": 20, "value": value}


def make_choice(*choices, control="q"):
    return {"type": "choices", "from_name": control, "value": {"choices": choices}}


def read_tasks(write_files, *tasks, images="pics/a.jpg pics/b.jpg"):
    return read_dataset(write_files(images, {"export.json": json.dumps(tasks)}))


def test_regions_are_percentages_rotated_about_the_top_left_corner(write_files):
    geometry = {"x": 50, "y": 10, "width": 25, "height": 20}
    results = (
        make_region(**geometry, rectanglelabels=["a"]),
        make_region(**geometry, rotation=90, rectanglelabels=["b"]),
        make_region("polygonlabels", points=[[0, 0], [50, 10], [25, 50]], polygonlabels=["c"]),
        make_region("ellipselabels", x=50, y=50, radiusX=10, radiusY=10, ellipselabels=["d"]),
        make_region("rectangle", "r1", **geometry),
        make_region("labels", "r1", **geometry, labels=["e"]),
        make_region("choices", "r1", **geometry, choices=["blurred"]),
        make_region("keypointlabels", x=1, y=1, width=0.2, keypointlabels=["nose"]),
        make_choice("night"),
    )
    dataset = read_tasks(write_files, make_task("a.jpg", *results))
    assert get_boxes(dataset)["a"] == [
        ("a", 20, 2, 30, 6),
        ("b", 16, 2, 20, 12),
        ("c", 0, 0, 20, 10),
        ("d", 16, 8, 24, 12),
        ("e", 20, 2, 30, 6),
    ]
    assert dataset.samples[0].tags == {*"abcde", "night"}


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/0a1b2c3d-a%20b.jpg",
        "/data/local-files/?d=set%5Cpics%5Ca%20b.jpg",
        "s3://bucket/2024/a b.jpg",
        "https://example.invalid/a%20b.jpg?token=1",
    ],
)
def test_urls_resolve_to_local_images(write_files, url):
    (sample,) = read_tasks(
        write_files, make_task(url, make_choice("cat")), images=["pics/a b.jpg"]
    ).samples
    assert (sample.path.name, sample.tags, sample.boxes) == ("a b.jpg", {"cat"}, None)


def test_cancelled_tasks_are_unlabelled_and_ground_truth_takes_precedence(write_files):
    annotated_twice = make_task("a.jpg", make_choice("cat"), ground_truth=True)
    annotated_twice["annotations"].append({"result": [make_choice("dog")]})
    dataset = read_tasks(write_files, annotated_twice, make_task("b.jpg", was_cancelled=True))
    assert [sample.tags for sample in dataset.samples] == [{"cat"}]
    assert has_diagnostic(dataset, "ground truth", "(1): pics/a.jpg")


def test_equal_choices_of_different_controls_are_separate_classes(write_files):
    choices = (
        make_choice("Yes", control="wet"),
        make_choice("Yes", control="dark"),
        make_choice("cat"),
    )
    assert read_tasks(write_files, make_task("a.jpg", *choices)).classes == (
        "cat",
        "dark: Yes",
        "wet: Yes",
    )


@pytest.mark.parametrize("key", ["taxonomy", "choices"])
def test_taxonomy_qualifies_only_ambiguous_leaves(write_files, key):
    paths = [["Tree", "Other"], ["Tree", "Oak"], ["Bush", "Low", "Other"]]
    tasks = [
        {"data": {"image": f"{stem}.jpg"}, "annotations": [{"result": [{"value": {key: [path]}}]}]}
        for stem, path in zip("abc", paths, strict=True)
    ]
    dataset = read_dataset(write_files(THREE_IMAGES, {"export.json": json.dumps(tasks)}))
    assert get_tags(dataset) == {"a": {"Tree/Other"}, "b": {"Oak"}, "c": {"Bush/Low/Other"}}


@pytest.mark.parametrize(
    ("files", "subject", "value"),
    [
        ({"l.json": '[{"image": "a.jpg", "annotations": 1}]'}, "l.json", "Label Studio"),
        ({"l.json": '[{"data": {"text": "hi"}, "annotations": []}]'}, "l.json", "(text)"),
    ],
)
def test_invalid_file_error_names_the_location_and_value(write_files, files, subject, value):
    assert_rejected(write_files("a.jpg b.jpg", files), subject, value)


def make_annotation(image, updated_at="1", **fields):
    builtin_fields = {
        "annotation_id": 1,
        "annotator": 1,
        "lead_time": 2.5,
        "updated_at": updated_at,
    }
    return (
        {"image": f"/data/local-files/?d=set/{image}.jpg", "id": ord(image)}
        | builtin_fields
        | fields
    )


FLAT_FORMATS = [("export.csv", format_csv), ("export.json", json.dumps)]


@pytest.mark.parametrize(("width", "height"), [(20, 40), (40, 20)])
def test_percentages_follow_exif_orientation(write_files, width, height):
    region = {"x": 50, "y": 0, "width": 50, "height": 25, "rectanglelabels": ["cat"]}
    region |= {"original_width": width, "original_height": height}
    root = write_files(files={"export.csv": format_csv([make_annotation("a", label=[region])])})
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 20)).save(root / "a.jpg", exif=exif)
    dataset = read_dataset(root)
    assert (get_boxes(dataset), dataset.samples[0].size) == (
        {"a": [("cat", 10, 0, 20, 10)]},
        (20, 40),
    )


@pytest.mark.parametrize(("name", "serialize"), FLAT_FORMATS)
def test_flat_export_uses_latest_choices(write_files, name, serialize):
    records = [
        make_annotation("a", "2", animal={"choices": ["cat", "fox, red"]}, site="n", split="test"),
        make_annotation("a", "1", animal="cow", site="n", split="test"),
        make_annotation("b", animal="cat", site="s", split="train"),
        make_annotation("c", annotation_id="", site="s", split="train"),
    ]
    dataset = read_dataset(write_files(THREE_IMAGES, {name: serialize(records)}))
    assert get_tags(dataset) == {"a": {"cat", "fox, red"}, "b": {"cat"}}
    assert [sample.splits for sample in dataset.samples] == [{"test"}, {"train"}]


@pytest.mark.parametrize(("name", "serialize"), FLAT_FORMATS)
def test_flat_regions_are_rotated_percentages(write_files, name, serialize):
    region = {
        "x": 50,
        "y": 10,
        "width": 25,
        "height": 20,
        "original_width": 1,
        "original_height": 1,
    }
    records = [
        make_annotation("a", label=[region | {"rotation": 90, "rectanglelabels": ["cat"]}]),
        make_annotation("b", box=[region], label=[region | {"labels": ["dog"]}]),
        make_annotation("c"),
    ]
    assert get_boxes(read_dataset(write_files(THREE_IMAGES, {name: serialize(records)}))) == {
        "a": [("cat", 16, 2, 20, 12)],
        "b": [("dog", 20, 2, 30, 6)],
        "c": [],
    }


def test_flat_upload_name_matches_original(write_files):
    record = make_annotation("a", choice="cat") | {"image": "/data/upload/1/0a1b2c3d-my_cat_1.jpg"}
    root = write_files(["my cat (1).jpg"], {"export.csv": format_csv([record])})
    assert get_tags(read_dataset(root)) == {"my cat (1)": {"cat"}}


def test_flat_ambiguous_choices_need_label_columns(write_files):
    records = [make_annotation("a", animal="cat", weather="rain")]
    root = write_files(THREE_IMAGES, {"export.csv": format_csv(records)})
    with pytest.raises(FoveateError):
        read_dataset(root)
    options = ReadOptions(label_columns=("animal",), group_column="weather")
    (sample,) = read_dataset(root, options).samples
    assert (sample.tags, sample.group) == ({"cat"}, "rain")
