"""Label file builders and assertions that the tests of several readers share."""

import csv
import io
import json

import pytest

from foveate.data.read import read_dataset
from foveate.errors import FoveateError

THREE_IMAGES = "a.jpg b.jpg c.jpg"
BNDBOX = "<bndbox><xmin>11</xmin><ymin>6</ymin><xmax>30</xmax><ymax>15</ymax></bndbox>"


def make_voc(name="nut", geometry=BNDBOX):
    return f"<annotation><object><name>{name}</name>{geometry}</object></annotation>"


def make_createml(file_names, image_key="image", annotations_key="annotations"):
    box = {"label": "bolt", "coordinates": {"x": 20, "y": 10, "width": 20, "height": 10}}
    return json.dumps([{image_key: name, annotations_key: [box]} for name in file_names])


def format_csv(records):
    columns = list(dict.fromkeys(key for record in records for key in record))
    writer = csv.DictWriter(stream := io.StringIO(), columns)
    writer.writeheader()
    for record in records:
        writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()})
    return stream.getvalue()


def get_tags(dataset):
    return {sample.path.stem: sample.tags for sample in dataset.samples}


def get_boxes(dataset):
    return {
        sample.path.stem: [(b.class_name, *(round(n, 6) for n in b.xyxy)) for b in sample.boxes]
        for sample in dataset.samples
    }


def get_labels(root):
    """Return "tags, then splits" for each sample of the data set at `root`, sorted."""
    return sorted(" ".join([*s.tags, *s.splits]) for s in read_dataset(root).samples)


def has_diagnostic(dataset, *values):
    """Return whether a single diagnostic contains all `values`."""
    return any(all(value in diagnostic for value in values) for diagnostic in dataset.diagnostics)


def assert_rejected(source, subject, value=""):
    """Assert a FoveateError whose subject ends with `subject` and whose text contains `value`."""
    with pytest.raises(FoveateError) as error:
        read_dataset(source)
    assert str(error.value.subject).endswith(str(subject))
    assert value in f"{error.value.cause} {error.value.remedy}"
