"""What each writer stores, what it counts as lost, and that other tools read it."""

import csv
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import yaml
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import foveate
from foveate.data.dataset import Box, Dataset, Sample
from foveate.data.read import ReadOptions, read_dataset

CAT = Box("cat", (2, 4, 12, 10))


def create_dataset(paths, classes=("cat",), **columns):
    """Each keyword gives one `Sample` field, with a value per path."""
    samples = []
    for index, path in enumerate(paths):
        fields = {name: values[index] for name, values in columns.items()}
        fields.setdefault("tags", [box.class_name for box in fields.get("boxes") or ()])
        sets = {
            name: frozenset(fields.pop(name, ())) for name in ("tags", "unknown_tags", "splits")
        }
        samples.append(Sample(path, **sets, **fields))
    return Dataset(paths[0].parent, "generated", tuple(classes), tuple(samples))


def read_splits(path):
    return {sample.path.stem: set(sample.splits) for sample in read_dataset(path).samples}


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("format", "output_name", "expected"),
    [
        ("coco", "out", {}),
        ("coco", "out.json", {"splits": 3, "image_ids": 3}),
        ("yolo", "out", {"crowd_flags": 1, "image_ids": 3, "class_ids": 3}),
        ("voc", "out", {"crowd_flags": 1, "image_ids": 3, "class_ids": 3, "class_order": 2}),
        ("csv", "out.csv", {"image_ids": 3, "class_ids": 3, "class_order": 2}),
    ],
)
def test_losses_are_counted(coco_source, tmp_path, format, output_name, expected):
    if format in ("voc", "csv"):
        expected = expected | {"unused_classes": 1}
    assert foveate.convert(coco_source, format, tmp_path / output_name).losses == expected


def test_command_counts_losses_on_stderr(run_cli, coco_source, tmp_path):
    status, stdout, stderr = run_cli(
        "convert", coco_source, "--format", "yolo", "--out", tmp_path / "out"
    )
    warnings = [line for line in stderr.splitlines() if line.startswith("Warning")]
    assert (status, stdout) == (0, "")
    assert [line.split()[-1] for line in warnings] == ["1.", "3.", "3."]


def test_command_passes_read_options(run_cli, create_images, tmp_path):
    images = create_images("a.jpg", "b.jpg")[0].parent
    (tmp_path / "in").mkdir()
    table, output = tmp_path / "in" / "table.csv", tmp_path / "out.csv"
    table.write_text("one,other,kinds,farm\na.jpg,b.jpg,x+y,north\nb.jpg,a.jpg,y,south\n")
    flags = ["--images", images, "--image-column", "other", "--label-columns", "kinds"]
    flags += ["--separator", "+", "--group-by", "farm"]
    assert run_cli("convert", table, "--format", "csv", "--out", output, *flags)[0] == 0
    samples = read_dataset(output, ReadOptions(group_column="group")).samples
    assert [(s.path.name, s.tags, s.group) for s in samples] == [
        ("a.jpg", {"y"}, "south"),
        ("b.jpg", {"x", "y"}, "north"),
    ]


def test_pycocotools_evaluates_with_original_ids(coco_source, tmp_path):
    foveate.convert(coco_source, "coco", tmp_path / "out")
    targets = COCO(tmp_path / "out/annotations/instances_train.json")
    assert (targets.getImgIds(), targets.getCatIds()) == ([11, 12], [3, 7, 9])
    assert [(a["area"], a["iscrowd"]) for a in targets.anns.values()] == [(60, 0), (800, 1)]
    detection = {"image_id": 11, "category_id": 7, "bbox": [2, 4, 10, 6], "score": 1}
    evaluation = COCOeval(targets, targets.loadRes([detection]), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


@pytest.mark.parametrize(
    ("format", "loader", "arguments"),
    [
        ("coco", "from_coco", ["images", "annotations/instances_train.json"]),
        ("yolo", "from_yolo", ["images/train", "labels/train", "data.yaml"]),
        ("voc", "from_pascal_voc", ["JPEGImages", "Annotations"]),
    ],
)
def test_supervision_loads_output(coco_source, tmp_path, format, loader, arguments):
    import supervision

    foveate.convert(coco_source, format, tmp_path / "out")
    paths = [str(tmp_path / "out" / argument) for argument in arguments]
    dataset = getattr(supervision.DetectionDataset, loader)(*paths)
    first, empty = (dataset.annotations[path] for path in sorted(dataset.image_paths)[:2])
    assert [dataset.classes[index] for index in first.class_id] == ["ant", "zebra"]
    assert first.xyxy.ravel().tolist() == pytest.approx([2, 4, 12, 10, 0, 0, 40, 20], abs=1e-3)
    assert len(empty) == 0


def test_voc_has_integer_coordinates_from_one(coco_source, tmp_path):
    foveate.convert(coco_source, "voc", tmp_path / "out")
    box = ElementTree.parse(tmp_path / "out/Annotations/a.xml").find("object/bndbox")
    assert [int(coordinate.text) for coordinate in box] == [3, 5, 12, 10]
    assert (tmp_path / "out/ImageSets/Main/train.txt").read_text() == "a\nb\n"


def test_voc_ids_become_coco_ids(create_images, tmp_path):
    paths = create_images("000012.jpg", "000005.jpg")
    dataset = create_dataset(paths, boxes=[(CAT,), ()], id=["000012", "000005"])
    assert foveate.convert(dataset, "coco", tmp_path / "out.json").losses == {}
    assert COCO(tmp_path / "out.json").getImgIds() == [12, 5]


@pytest.mark.parametrize("format", ["coco", "voc"])
def test_overlapping_splits_are_kept(create_images, tmp_path, format):
    splits = {"a": {"train", "trainval"}, "b": {"val", "trainval"}, "c": {"test"}}
    paths = create_images("a.jpg", "b.jpg", "c.jpg")
    dataset = create_dataset(paths, boxes=[(CAT,)] * 3, splits=[*splits.values()])
    assert foveate.convert(dataset, format, tmp_path / "out").losses == {}
    assert read_splits(tmp_path / "out") == splits
    assert [sample.boxes for sample in read_dataset(tmp_path / "out").samples] == [(CAT,)] * 3


@pytest.mark.parametrize("format", ["yolo", "csv"])
def test_single_split_formats_keep_test_images_out_of_train(create_images, tmp_path, format):
    splits = [{"train", "trainval"}, {"val", "trainval"}, {"train", "test"}]
    paths = create_images("a.jpg", "b.jpg", "c.jpg")
    dataset = create_dataset(paths, boxes=[(CAT,)] * 3, splits=splits)
    assert foveate.convert(dataset, format, tmp_path / "out").losses == {"splits": 3}
    assert read_splits(tmp_path / "out") == {"a": {"train"}, "b": {"val"}, "c": {"test"}}


@pytest.mark.parametrize(
    ("format", "other_path"), [("coco", "annotations/other.json"), ("yolo", "labels/other/c.txt")]
)
def test_nonstandard_split_is_not_trained_on(create_images, tmp_path, format, other_path):
    paths = create_images("a.jpg", "b.jpg", "c.jpg")
    dataset = create_dataset(paths, boxes=[(CAT,)] * 3, splits=[{"train"}, {"dev"}, {"external"}])
    result = foveate.convert(dataset, format, tmp_path / "out")
    assert result.losses == {"splits": 1, "unlisted_images": 1}
    assert (tmp_path / "out" / other_path).is_file()
    splits = read_splits(tmp_path / "out")
    assert (splits["a"], splits["b"], splits.get("c", set())) == ({"train"}, {"val"}, set())


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ([(), ()], {"train": "images", "val": "images"}),
        ([(), {"test"}], {"train": "images/train", "val": "images/train", "test": "images/test"}),
        ([{"trainval"}, {"valid"}], {"train": "images/train", "val": "images/val"}),
        ([{"test"}, {"test"}], {"train": "", "val": "", "test": "images/test"}),
    ],
)
def test_data_yaml_has_mandatory_keys(create_images, tmp_path, splits, expected):
    classes = ("cat", "no", "007", "a: b", "~")
    paths = create_images("a.jpg", "b.jpg")
    dataset = create_dataset(paths, classes, boxes=[(CAT,), ()], splits=splits)
    foveate.convert(dataset, "yolo", tmp_path / "out")
    config = yaml.safe_load((tmp_path / "out/data.yaml").read_text())
    assert config == expected | {"names": dict(enumerate(classes))}


@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_unlabelled_image_does_not_become_negative(create_images, tmp_path, format):
    paths = create_images("partial.jpg", "negative.jpg", "unlabelled.jpg", "no_row.jpg")
    table = paths[0].with_name("labels.csv")
    table.write_text("image,cat,dog\npartial.jpg,1,\nnegative.jpg,0,0\nunlabelled.jpg,,\n")
    result = foveate.convert(table, format, tmp_path / "out")
    keys = ("unlabelled_images", "unknown_tags", "tags_as_boxes")
    assert (result.image_count, [result.losses[key] for key in keys]) == (2, [1, 1, 1])
    samples = read_dataset(tmp_path / "out").samples
    assert {s.path.stem: s.tags for s in samples} == {"partial": {"cat"}, "negative": set()}
    assert len(list((tmp_path / "out").rglob("*.jpg"))) == 2


def test_csv_keeps_unknown_tags_and_unused_classes(create_images, tmp_path):
    paths = create_images("a.jpg", "b.jpg", "c.jpg")
    tags, unknown = [{"cat"}, set(), set()], [{"dog"}, set(), {"cat", "dog"}]
    dataset = create_dataset(paths, ("cat", "dog", "emu"), tags=tags, unknown_tags=unknown)
    assert foveate.convert(dataset, "csv", tmp_path / "out.csv").losses == {}
    restored = read_dataset(tmp_path / "out.csv")
    assert (restored.classes, restored.samples) == (dataset.classes, dataset.samples)


@pytest.mark.parametrize("name", ["target", "is_valid", "dev", "score:cat", "a;b", "nan", "image"])
def test_csv_has_no_class_column_that_would_be_misread(create_images, tmp_path, name):
    paths = create_images("a.jpg", "b.jpg")
    dataset = create_dataset(
        paths, ("cat", name), tags=[{name}, {"cat"}], unknown_tags=[(), {name}]
    )
    assert foveate.convert(dataset, "csv", tmp_path / "out.csv").losses["unknown_tags"] == 1
    samples = read_dataset(tmp_path / "out.csv").samples
    assert [(s.tags, s.splits) for s in samples] == [({name}, set()), ({"cat"}, set())]


def test_csv_keeps_tags_beside_boxes(create_images, tmp_path):
    paths = create_images("a.jpg")
    dataset = create_dataset(paths, ("cat", "night"), boxes=[(CAT,)], tags=[{"cat", "night"}])
    assert foveate.convert(dataset, "csv", tmp_path / "out.csv").losses == {}
    [sample] = read_dataset(tmp_path / "out.csv").samples
    assert (sample.tags, sample.boxes) == ({"cat", "night"}, (CAT,))


@pytest.mark.parametrize("boxes", [None, (Box("=A1", (0, 0, 9, 9)),)])
def test_csv_has_no_formula_cells(create_images, boxes):
    paths = create_images("=a.jpg")
    fields = {"boxes": [boxes], "tags": [{"=A1"}], "splits": [{"+x"}], "group": ["@g"]}
    dataset = create_dataset(paths, ("=A1", "-unused"), **fields)
    [row] = read_rows(foveate.convert(dataset, "csv", paths[0].with_name("out.csv")).path)
    assert [cell for cell in (*row, *row.values()) if cell.startswith(tuple("=+-@"))] == []


def test_voc_rejects_class_that_xml_cannot_store(create_images, tmp_path):
    dataset = create_dataset(create_images("a.jpg"), ("a\x01",), tags=[{"a\x01"}])
    with pytest.raises(foveate.FoveateError):
        foveate.convert(dataset, "voc", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", ["yolo", "voc"])
def test_boxes_are_clipped(create_images, tmp_path, format):
    outside = Box("cat", (50, 0, 60, 10))
    boxes = [(Box("cat", (-4, 5, 50, 10)), outside), (outside,)]
    dataset = create_dataset(create_images("a.jpg", "b.jpg"), boxes=boxes)
    losses = foveate.convert(dataset, format, tmp_path / "out").losses
    keys = ("clipped_boxes", "empty_boxes", "unlabelled_images")
    assert [losses[key] for key in keys] == [1, 2, 1]
    [sample] = read_dataset(tmp_path / "out").samples
    assert [box.xyxy for box in sample.boxes] == [pytest.approx((0, 5, 40, 10))]


def test_coordinates_are_pixels_of_upright_image(create_images, tmp_path):
    paths = create_images("rotated.jpg", "resized.jpg", "other_shape.jpg", "damaged.jpg")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 20)).save(paths[0], exif=exif)
    paths[3].write_bytes(b"not an image")
    dataset = create_dataset(
        paths,
        tags=[{"cat"}] * 4,
        boxes=[None, (CAT,), (CAT,), None],
        size=[None, (80, 40), (30, 30), None],
    )
    result = foveate.convert(dataset, "coco", tmp_path / "out.json")
    document = json.loads(result.path.read_text())
    assert [(i["width"], i["height"]) for i in document["images"]] == [(20, 40), (40, 20)]
    assert [a["bbox"] for a in document["annotations"]] == [[0, 0, 20, 40], [1, 2, 5, 3]]
    assert result.losses == {"unsized_images": 2, "tags_as_boxes": 1}


def test_only_colliding_names_change(create_images, tmp_path):
    paths = create_images("x/a.jpg", "y/A.jpg", "y/a.png", "x_a.jpg", "b.jpg", ".hidden.jpg")
    result = foveate.convert(create_dataset(paths, tags=[{"cat"}] * 6), "csv", tmp_path / "out")
    names = ["x_a_2.jpg", "y_A.jpg", "y_a_2.png", "x_a.jpg", "b.jpg", "_hidden.jpg"]
    rows = read_rows(tmp_path / "out/labels.csv")
    assert [row["image"] for row in rows] == [f"images/{name}" for name in names]
    assert result.losses == {"renamed_images": 4}


def test_convert_check_and_help_do_not_import_torch(coco_source, tmp_path):
    script = """if True:
        import sys, foveate, foveate.cli
        source, directory = sys.argv[1:]
        foveate.convert(source, "coco", f"{directory}/out.json")
        commands = [["--help"], ["convert", "--help"], ["check", source]]
        for name in ("coco", "yolo", "voc", "csv"):
            commands.append(["convert", source, "--format", name, "--out", f"{directory}/{name}"])
        for arguments in commands:
            foveate.cli.app(arguments, standalone_mode=False)
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script, coco_source, tmp_path], check=True)
    assert (tmp_path / "csv/labels.csv").is_file()
