"""Property tests: all formats give the same data set, and corrupt input raises FoveateError."""

import csv
import io
import json
import re
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unicodedata import normalize
from xml.sax.saxutils import escape, quoteattr

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from PIL import Image

from foveate.data.candidates.read import read_candidates
from foveate.data.image import ImageLoader
from foveate.data.read import read_dataset
from foveate.errors import FoveateError

WIDTH, HEIGHT = 80, 40
NAMES = ["cat", "traffic light", "café", "고양이", "R&D <1>", 'say "a"', "no", "007"]
STEMS = ["a", "b 1", "é", "v1.2", "0042"]


def create_settings(example_count):
    phases = [Phase.generate]
    return settings(max_examples=example_count, derandomize=True, deadline=None, phases=phases)


def encode_image(format):
    Image.linear_gradient("L").resize((WIDTH, HEIGHT)).save(stream := io.BytesIO(), format)
    return stream.getvalue()


JPEG_BYTES = encode_image("JPEG")


def get_classes(labels):
    return sorted({box[0] for boxes in labels.values() for box in boxes})


def encode_coco(labels):
    ids = {name: 90 - 7 * n for n, name in enumerate(get_classes(labels))}
    document = {
        "images": [{"id": n, "file_name": f"{stem}.jpg"} for n, stem in enumerate(labels)],
        "annotations": [
            {"image_id": n, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for n, boxes in enumerate(labels.values())
            for name, x1, y1, x2, y2 in boxes
        ],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
    }
    return {"labels.json": json.dumps(document, ensure_ascii=False)}


def encode_xml_files(labels, header, format_shape):
    def format_objects(boxes):
        return (
            f"<object><name>{escape(n)}</name>{format_shape(*box)}</object>" for n, *box in boxes
        )

    return {
        f"{stem}.xml": f"<annotation>{header}{''.join(format_objects(boxes))}</annotation>"
        for stem, boxes in labels.items()
    }


def encode_voc(labels):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    return encode_xml_files(labels, "", lambda x1, y1, x2, y2: box.format(x1 + 1, y1 + 1, x2, y2))


def encode_labelme_xml(labels):
    polygon = "<polygon><pt><x>{}</x><y>{}</y></pt><pt><x>{}</x><y>{}</y></pt></polygon>"
    size = f"<imagesize><nrows>{HEIGHT}</nrows><ncols>{WIDTH}</ncols></imagesize>"
    return encode_xml_files(labels, size, polygon.format)


def encode_yolo(labels):
    names = get_classes(labels)

    def format_row(name, x1, y1, x2, y2):
        centre = (x1 + x2) / 2 / WIDTH, (y1 + y2) / 2 / HEIGHT
        numbers = names.index(name), *centre, (x2 - x1) / WIDTH, (y2 - y1) / HEIGHT
        return " ".join(map(str, numbers)) + "\n"

    files = {
        f"{stem}.txt": "".join(format_row(*box) for box in boxes) for stem, boxes in labels.items()
    }
    return files | {"data.yaml": f"train: .\nnames: {json.dumps(names, ensure_ascii=False)}"}


def encode_cvat(labels):
    tag = '<box label={} xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'

    def format_boxes(boxes):
        return "".join(tag.format(quoteattr(name), *xyxy) for name, *xyxy in boxes)

    images = (
        f'<image name="{stem}.jpg">{format_boxes(boxes)}</image>' for stem, boxes in labels.items()
    )
    return {"annotations.xml": f"<annotations>{''.join(images)}</annotations>"}


def encode_label_studio(labels):
    def build_result(name, x1, y1, x2, y2):
        x_scale, y_scale = 100 / WIDTH, 100 / HEIGHT
        origin = {"x": x1 * x_scale, "y": y1 * y_scale, "rotation": 0}
        size = {"width": (x2 - x1) * x_scale, "height": (y2 - y1) * y_scale}
        return {"type": "rectanglelabels", "value": origin | size | {"rectanglelabels": [name]}}

    tasks = [
        {
            "annotations": [{"result": [build_result(*box) for box in boxes]}],
            "data": {"image": f"/data/upload/1/0123abcd-{stem}.jpg"},
        }
        for stem, boxes in labels.items()
    ]
    return {"export.json": json.dumps(tasks, ensure_ascii=False)}


def encode_labelme(labels):
    def encode_document(stem, boxes):
        shapes = [{"label": name, "points": [box[:2], box[2:]]} for name, *box in boxes]
        return json.dumps({"shapes": shapes, "imagePath": f"{stem}.jpg"}, ensure_ascii=False)

    return {f"{stem}.json": encode_document(stem, boxes) for stem, boxes in labels.items()}


def build_box_rows(labels):
    rows = [
        [f"{stem}.jpg", *box]
        for stem, image_boxes in labels.items()
        for box in image_boxes or [[""] * 5]
    ]
    return [["filename", "class", "xmin", "ymin", "xmax", "ymax"], *rows]


def encode_csv(rows, delimiter=","):
    csv.writer(stream := io.StringIO(), delimiter=delimiter).writerows(rows)
    return {"labels.csv": stream.getvalue()}


def encode_workbook(rows):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    book.save(stream := io.BytesIO())
    return {"labels.xlsx": stream.getvalue()}


def encode_box_csv(labels):
    return encode_csv(build_box_rows(labels))


def encode_european_csv(labels):
    rows = [
        [*row[:2], *(f" {n} ".replace(".", ",") for n in row[2:])] for row in build_box_rows(labels)
    ]
    return encode_csv([["Boxes"], [], *rows], ";")


def encode_box_workbook(labels):
    return encode_workbook(build_box_rows(labels))


def encode_tag_lists(labels):
    rows = [[stem, json.dumps([box[0] for box in boxes])] for stem, boxes in labels.items()]
    return encode_csv([["image", "tags"], *rows], "\t")


def encode_flag_workbook(labels):
    names = get_classes(labels)
    rows = [
        [stem, *(n in {b[0] for b in image_boxes} for n in names)]
        for stem, image_boxes in labels.items()
    ]
    return encode_workbook([["image", *names], *rows])


BOX_ENCODERS = [
    encode_coco,
    encode_voc,
    encode_yolo,
    encode_cvat,
    encode_label_studio,
    encode_labelme,
    encode_labelme_xml,
]
BOX_ENCODERS += [encode_box_csv, encode_european_csv, encode_box_workbook]
ENCODERS = [*BOX_ENCODERS, encode_tag_lists, encode_flag_workbook]


@st.composite
def draw_box(draw):
    x, y, width, height = (draw(st.integers(low, 40)) / 2 for low in (0, 0, 5, 5))
    return draw(st.sampled_from(NAMES)), x, y, x + width, y + height


LABELS = st.dictionaries(
    st.sampled_from(STEMS), st.lists(draw_box(), max_size=3, unique=True), min_size=1
)


@contextmanager
def create_directory(files):
    with tempfile.TemporaryDirectory() as directory:
        for name, data in files.items():
            Path(directory, name).write_bytes(data)
        yield Path(directory)


def encode_text_files(files, encoding="utf-8"):
    return {name: t.encode(encoding) if isinstance(t, str) else t for name, t in files.items()}


@pytest.mark.parametrize("encode", ENCODERS)
@create_settings(15)
@given(
    labels=LABELS.filter(get_classes),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    forms=st.tuples(*[st.sampled_from(["NFC", "NFD"])] * 2),
)
def test_all_formats_give_the_same_dataset(encode, labels, encoding, forms):
    normalized = {
        s: [(normalize(forms[0], n), *box) for n, *box in image_boxes]
        for s, image_boxes in labels.items()
    }
    images = {normalize(forms[1], f"{stem}.jpg"): JPEG_BYTES for stem in labels}
    with create_directory(images | encode_text_files(encode(normalized), encoding)) as directory:
        dataset = read_dataset(directory)
    assert sorted(dataset.classes) == get_classes(labels)
    samples = {normalize("NFC", sample.path.stem): sample for sample in dataset.samples}
    assert samples.keys() == labels.keys()
    for stem, sample in samples.items():
        assert (sample.tags, sample.unknown_tags) == ({box[0] for box in labels[stem]}, set())
        if encode in BOX_ENCODERS:
            actual = [(box.class_name, *(round(n, 6) for n in box.xyxy)) for box in sample.boxes]
            assert actual == labels[stem]


VALID_LABELS = {
    "a": [("cat", 1, 2, 30.5, 20), ("café", 5, 5, 9, 9)],
    "b": [("cat", 0, 0, 8, 8)],
    "c": [],
}
INVALID_VALUES = [
    *(b"", b"null", b"NaN", b"nan", b"-1", b"0", b"1e999", b"1e308", b"Infinity", b"9" * 400),
    *(b"[]", b"{}", b"[[]]", b"true", b'""', b'"', b"'", b"\\", b"\\ud800", b"\\u0000", b"\0"),
    *(
        b"\xff",
        b"\n",
        b"\r",
        b",",
        b";",
        b"<",
        b"&#0;",
        b"(",
        b"()",
        b"..",
        b"/",
        b"*a",
        b"x" * 300,
    ),
]


def corrupt_tokens(data, random):
    """Replace whole words and numbers, so that most corrupt files still pass the parser."""
    tokens = re.findall(rb"[\w.]+|.", data, re.DOTALL) or [b""]
    words = [n for n, token in enumerate(tokens) if token[:1].isalnum()] or [0]
    for _ in range(random.choice([1, 1, 2, 3])):
        index = random.choice(words if random.random() < 0.8 else range(len(tokens)))
        tokens[index] = random.choice(INVALID_VALUES if random.random() < 0.7 else tokens)
    return b"".join(tokens[: random.randrange(len(tokens))] if random.random() < 0.05 else tokens)


@pytest.mark.parametrize("encode", ENCODERS)
@create_settings(80)
@given(random=st.randoms(use_true_random=True))
def test_corrupt_labels_raise_only_foveate_error(encode, random):
    files = encode_text_files(encode(VALID_LABELS))
    name = random.choice(sorted(files))
    files[name] = corrupt_tokens(files[name], random)
    with create_directory(
        files | {f"{stem}.jpg": JPEG_BYTES for stem in VALID_LABELS}
    ) as directory:
        for source in (directory, directory / name):
            with suppress(FoveateError):
                for sample in read_dataset(source).samples:
                    assert all(abs(n) < 1e30 for box in sample.boxes or () for n in box.xyxy)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", b'[{"image_id": 1, "category_id": 2, "bbox": [1, 2, 3, 4], "score": 0.5}]'),
        ("a.txt", b"0 0.5 0.5 0.2 0.2 0.9\n1 0.5 0.5 0.2 0.2 0.1\n"),
    ],
)
@create_settings(80)
@given(random=st.randoms(use_true_random=True))
def test_corrupt_candidates_raise_only_foveate_error(name, data, random):
    with (
        create_directory({name: corrupt_tokens(data, random)}) as directory,
        suppress(FoveateError),
    ):
        read_candidates(directory if name.endswith(".txt") else directory / name)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "HEIC"])
@create_settings(40)
@given(random=st.randoms(use_true_random=True))
def test_corrupt_images_raise_only_foveate_error(format, random):
    heic = Path(__file__).with_name("sideways.heic")
    data = bytearray(heic.read_bytes() if format == "HEIC" else encode_image(format))
    data[random.randrange(min(len(data), 400))] = random.randrange(256)
    with create_directory({"a.jpg": data}) as directory, suppress(FoveateError):
        ImageLoader().load(directory / "a.jpg")
