import json
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from PIL import ExifTags, Image

from foveate import FoveateError
from foveate.data.checks.boxes import align_boxes_to_images
from foveate.data.prelabel import PredictedLabel, Prelabel
from foveate.data.prelabeling import PRELABEL_FORMATS, write_prelabels
from foveate.data.read import open_dataset, read_dataset
from foveate.data.xmp_keywords import DIGIKAM_TAGS, HIERARCHICAL_SUBJECT, XmpPacket

CLASSES = ("zebra", 'R&D <"1">', "犬", "unused")
BOX_FORMATS = ["coco", "yolo", "voc", "cvat", "label-studio"]
FOREIGN_SIDECAR = """<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
 <r:Description xmlns:d="http://purl.org/dc/elements/1.1/" xmlns:k="http://www.digikam.org/ns/1.0/"
   xmlns:dt="http://darktable.sf.net/" dt:history_end="7">
  <!-- a comment -->
  <d:subject><r:Bag><r:li>Paris</r:li></r:Bag></d:subject>
  <k:TagsList><r:Seq><r:li>France/Paris</r:li></r:Seq></k:TagsList>
 </r:Description>
</r:RDF></x:xmpmeta>
<?xpacket end="w"?>"""


def create_result(path, names, kind="tags", box=(2, 4, 12.5, 10), size=(40, 20), classes=CLASSES):
    labels = tuple(PredictedLabel(name, 0.75, box) for name in names)
    prelabel = Prelabel(path and str(path), *size, kind, classes, labels)
    return SimpleNamespace(to_prelabel=lambda: prelabel)


def read_packet(path):
    return XmpPacket(path, path.read_text("utf-8"))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", ["boxes", "tags"])
@pytest.mark.parametrize("format", BOX_FORMATS)
def test_labels_are_read_back(create_images, tmp_path, format, kind):
    paths = create_images("a/1.jpg", "b/1.jpg", "x #%20.png", "y.jpg", "z.jpg")
    names = [CLASSES[:2], CLASSES[2:3], CLASSES[:1], (), ()]
    failure = SimpleNamespace(image="broken.jpg", error="cannot be decoded")
    results = [create_result(*pair, kind) for pair in zip(paths, names, strict=True)]
    originals = read_files(tmp_path / "source")

    summary = write_prelabels([*results, failure], format, tmp_path / "out")

    assert (summary.image_count, summary.losses["unreadable_images"]) == (5, 1)
    samples = {s.path.read_bytes(): s for s in read_dataset(tmp_path / "out").samples}
    assert [samples[originals[path]].tags for path in paths] == [*map(set, names)]
    if kind == "boxes":
        boxes = [box.xyxy for sample in samples.values() for box in sample.boxes]
        assert boxes == [pytest.approx((2, 4, 12.5, 10), abs=1e-3)] * 4
    assert read_files(tmp_path / "source") == originals


@pytest.mark.parametrize("format", BOX_FORMATS)
def test_boxes_are_clipped_to_the_upright_image(tmp_path, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 20)).save(path := tmp_path / "rotated.jpg", exif=exif)
    result = create_result(path, ["zebra"], "boxes", box=(-3, 25, 10, 38), size=(20, 40))
    assert write_prelabels(result, format, tmp_path / "out").losses["clipped_boxes"] == 1
    [sample] = align_boxes_to_images(read_dataset(tmp_path / "out")).samples
    assert sample.size == (20, 40)
    assert sample.boxes[0].xyxy == pytest.approx((0, 25, 10, 38), abs=1e-3)


def test_coco_file_refers_to_the_originals(create_images, tmp_path):
    [path] = create_images("a.jpg")
    write_prelabels([create_result(path, ["zebra"], "boxes")], "coco", tmp_path / "out.json")
    assert read_dataset(tmp_path / "out.json").paths == [path]


def test_cvat_frame_ids_follow_the_sorted_names(create_images, tmp_path):
    results = [create_result(path, ["zebra"], "boxes") for path in create_images("b.jpg", "a.jpg")]
    write_prelabels(results, "cvat", tmp_path / "out")
    images = ElementTree.parse(tmp_path / "out/annotations.xml").findall("image")
    assert [(x.get("id"), x.get("name")) for x in images] == [("0", "a.jpg"), ("1", "b.jpg")]
    labels = json.loads((tmp_path / "out/task-labels.json").read_text())
    assert [(x["name"], x["type"]) for x in labels] == [(name, "rectangle") for name in CLASSES]


@pytest.mark.parametrize(
    ("kind", "control_tag", "choice"),
    [
        ("boxes", "RectangleLabels", None),
        ("tags", "Choices", "multiple"),
        ("class", "Choices", "single"),
    ],
)
def test_label_studio_tasks_match_their_config(create_images, tmp_path, kind, control_tag, choice):
    [path] = create_images("a b&c.jpg")
    write_prelabels([create_result(path, ["zebra"], kind)], "label-studio", tmp_path / "round 1")
    [task] = json.loads((tmp_path / "round 1/tasks.json").read_text())
    image, control = ElementTree.parse(tmp_path / "round 1/label-config.xml").getroot()
    [result] = task["predictions"][0]["result"]
    assert task["data"] == {"image": "/data/local-files/?d=round%201/images/a%20b%26c.jpg"}
    assert (control.tag, control.get("choice")) == (control_tag, choice)
    assert (result["from_name"], result["to_name"]) == (control.get("name"), image.get("name"))
    assert result["value"][control_tag.lower()] == ["zebra"]
    assert tuple(option.get("value") for option in control) == CLASSES


def test_label_studio_predictions_are_read_in_any_key_order(create_images, tmp_path):
    result = create_result(*create_images("a.jpg"), ["zebra"], "boxes")
    path = write_prelabels([result], "label-studio", tmp_path / "out").path / "tasks.json"
    [task] = json.loads(path.read_text())
    path.write_text(json.dumps([dict(reversed(task.items()))]))
    assert read_dataset(path).classes == ("zebra",)


def test_label_studio_export_takes_precedence_over_predictions(create_images, tmp_path):
    [path] = create_images("a.jpg")
    write_prelabels([create_result(path, ["zebra"])], "label-studio", tmp_path / "out")
    [task] = json.loads((tmp_path / "out/tasks.json").read_text())
    task["annotations"] = [{"result": [{"type": "choices", "value": {"choices": ["horse"]}}]}]
    (tmp_path / "out/export.json").write_text(json.dumps([task]))
    assert read_dataset(tmp_path / "out").classes == ("horse",)


@pytest.mark.parametrize("link", [False, True])
def test_directories_sort_images_by_class(create_images, tmp_path, link):
    paths = create_images("a/1.jpg", "b/1.jpg", "2.jpg")
    names = [["zebra", "犬"], ["犬"], []]
    out = tmp_path / "out"
    write_prelabels(map(create_result, paths, names), "directories", out, link=link)
    expected = {"zebra/a_1.jpg": 0, "犬/a_1.jpg": 0, "犬/b_1.jpg": 1, "_unlabeled/2.jpg": 2}
    assert {path.relative_to(out).as_posix() for path in out.glob("*/*")} == set(expected)
    for name, index in expected.items():
        assert (out / name).read_bytes() == paths[index].read_bytes()
        assert (out / name).is_symlink() == link
    assert read_dataset(out).classes == ("zebra", "犬")


def test_unsafe_class_names_get_distinct_directories(create_images, tmp_path):
    classes = ("../up", "..", "a/b", "a_b", "Cat", "cat", "NUL", "etc.", "_unlabeled", "/")
    result = create_result(*create_images("a.jpg"), classes, classes=classes)
    summary = write_prelabels(result, "directories", tmp_path / "out")
    expected = [
        "_._up",
        "_._",
        "a_b_2",
        "a_b",
        "Cat",
        "cat_2",
        "NUL_",
        "etc._",
        "_unlabeled_2",
        "_",
    ]
    assert {path.parent.name for path in tmp_path.glob("out/*/a.jpg")} == set(expected)
    assert summary.losses == {"renamed_classes": 8}


@pytest.mark.parametrize("format", PRELABEL_FORMATS)
def test_existing_output_needs_overwrite(create_images, tmp_path, format):
    paths, out = create_images("a.jpg", "b.jpg"), tmp_path / "out"
    write_prelabels([create_result(path, ["zebra"]) for path in paths], format, out)
    expected, results = read_files(out), [*map(create_result, paths, [["犬"], ["unused"]])]
    with pytest.raises(FoveateError, match="--overwrite"):
        write_prelabels(results, format, out)
    assert read_files(out) == expected
    write_prelabels(results, format, out, overwrite=True)
    dataset = open_dataset(out, tmp_path / "source" if format == "xmp" else None)
    assert {tag for sample in dataset.samples for tag in sample.tags} == {"犬", "unused"}


def test_output_that_contains_an_input_is_rejected(create_images, tmp_path):
    result = create_result(*create_images("a.jpg"), ["zebra"])
    with pytest.raises(FoveateError, match="contains the input"):
        write_prelabels([result], "directories", tmp_path / "source", overwrite=True)


@pytest.mark.parametrize(
    ("format", "name", "options", "message"),
    [
        ("pascal", "out", {}, "pascal"),
        ("cvat", "out.xml", {}, "directory"),
        ("yolo", "out", {"link": True}, "--link"),
        ("coco", "out", {"merge": True}, "--merge"),
    ],
)
def test_arguments_are_checked_before_predicting(tmp_path, format, name, options, message):
    with pytest.raises(FoveateError, match=message):
        write_prelabels(map(pytest.fail, ["predicted"]), format, tmp_path / name, **options)


@pytest.mark.parametrize("format", ["voc", "cvat", "label-studio", "xmp"])
def test_class_that_xml_cannot_store_is_rejected(create_images, tmp_path, format):
    result = create_result(*create_images("a.jpg"), ["a\x01"], classes=("a\x01",))
    with pytest.raises(FoveateError, match="XML"):
        write_prelabels([result], format, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_image_in_memory_is_rejected(tmp_path):
    with pytest.raises(FoveateError, match="in memory"):
        write_prelabels([create_result(None, ["zebra"])], "coco", tmp_path / "out")


def test_sidecars_are_written_beside_the_images_and_read_back(create_images, tmp_path):
    paths, names = create_images("a.jpg", "a.png", "c.jpg"), [CLASSES[:2], CLASSES[2:3], ()]
    originals = read_files(tmp_path / "source")
    write_prelabels(map(create_result, paths, names), "xmp", tmp_path)
    assert all(path.with_name(f"{path.name}.xmp").exists() for path in paths)
    samples = read_dataset(tmp_path / "source").samples
    assert [(x.path, x.tags) for x in samples] == [*zip(paths, map(set, names), strict=True)]
    assert originals.items() <= read_files(tmp_path / "source").items()


def test_sidecars_elsewhere_mirror_the_image_tree(create_images, tmp_path):
    paths, out = create_images("x/1.jpg", "y/1.jpg", "y/1.png"), tmp_path / "out"
    results = map(create_result, paths, [["zebra"], ["犬"], ["zebra"]])
    write_prelabels(results, "xmp", out, stem_sidecars=True)
    keywords = {path: read_packet(path).get_keywords() for path in read_files(out)}
    assert keywords == {out / "x/1.xmp": ["zebra"], out / "y/1.xmp": ["犬", "zebra"]}


def test_class_directories_take_precedence_over_sidecars(create_images, tmp_path):
    results = [create_result(path, ["zebra"]) for path in create_images("cat/1.jpg", "dog/2.jpg")]
    write_prelabels(results, "xmp", tmp_path / "source")
    assert read_dataset(tmp_path / "source").classes == ("cat", "dog")


def test_foreign_sidecar_is_changed_only_by_merge(create_images, tmp_path):
    results = [create_result(path, ["R&D"]) for path in create_images("a.jpg", "b.jpg")]
    (sidecar := tmp_path / "source/b.jpg.xmp").write_text(FOREIGN_SIDECAR)
    expected = read_files(tmp_path)
    for overwrite in (False, True):
        with pytest.raises(FoveateError, match="--merge"):
            write_prelabels(results, "xmp", sidecar.parent, overwrite=overwrite)
    assert read_files(tmp_path) == expected

    for _ in range(2):
        write_prelabels(results, "xmp", sidecar.parent, merge=True, overwrite=True)
    packet = read_packet(sidecar)
    assert packet.get_keywords() == ["Paris", "R&D"]
    assert packet.get_keywords(DIGIKAM_TAGS) == ["France/Paris", "R&D"]
    assert not packet.has_property(HIERARCHICAL_SUBJECT)
    for text in ('dt:history_end="7"', "<!-- a comment -->", '<?xpacket end="w"?>'):
        assert text in sidecar.read_text()


@pytest.mark.parametrize("text", ["<a>", "<a/>", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>'])
def test_malformed_sidecar_stops_a_merge_before_any_write(create_images, tmp_path, text):
    results = [create_result(path, ["zebra"]) for path in create_images("a.jpg", "b.jpg")]
    (tmp_path / "source/b.jpg.xmp").write_text(text)
    expected = read_files(tmp_path)
    with pytest.raises(FoveateError, match=r"b\.jpg\.xmp"):
        write_prelabels(results, "xmp", tmp_path / "source", merge=True)
    assert read_files(tmp_path) == expected


def test_new_sidecar_keeps_the_embedded_keywords(tmp_path):
    Image.new("RGB", (40, 20)).save(path := tmp_path / "a.jpg", xmp=FOREIGN_SIDECAR.encode())
    write_prelabels([create_result(path, ["zebra"])], "xmp", tmp_path)
    packet = read_packet(tmp_path / "a.jpg.xmp")
    assert packet.get_keywords() == packet.get_keywords(HIERARCHICAL_SUBJECT) == ["Paris", "zebra"]
