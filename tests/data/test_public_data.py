import os
import subprocess
import sys
from pathlib import Path

import pytest

from foveate.data.read import read_dataset, read_labels
from foveate.errors import FoveateError


@pytest.mark.parametrize(
    ("source", "format", "image_count", "box_count"),
    [
        ("coco_dataset/coco", "COCO", 2, 3),
        ("coco_dataset/coco_labels", "COCO", 2, 0),
        ("coco_dataset/mmdet_coco", "COCO", 2, 3),
        ("kaggle_dataset/image_csv/ann_wo_ext.csv", "table", 5, 0),
        ("coco_dataset/coco_instances", "COCO", 2, 3),
        ("coco_dataset/coco_panoptic", "COCO", 2, 3),
        ("coco_dataset/coco_person_keypoints", "COCO", 2, 3),
        ("coco_dataset/coco_roboflow", "COCO", 2, 3),
        ("coco_dataset/coco_stuff", "COCO", 2, 2),
        ("cvat_dataset/for_images/export_project", "CVAT", 6, 6),
        ("cvat_dataset/for_images/export_task", "CVAT", 1, 1),
        ("kaggle_dataset/relaxed_coco", "COCO", 2, 2),
        ("kaggle_dataset/relaxed_voc2", "Pascal VOC", 1, 2),
        ("labelme_dataset", "LabelMe XML", 1, 7),
        ("voc_dataset/voc_dataset3", "Pascal VOC", 1, 1),
        ("kaggle_dataset/image_csv_multi_label/ann.csv", "table", 6, 0),
        ("kaggle_dataset/relaxed_voc1", "Pascal VOC", 1, 2),
        ("roboflow_dataset/coco", "COCO", 3, 4),
        ("roboflow_dataset/multiclass", "table", 3, 0),
        ("roboflow_dataset/voc", "Pascal VOC", 3, 4),
        ("roboflow_dataset/yolo", "YOLO", 3, 4),
        ("voc_dataset/voc_dataset1", "Pascal VOC", 1, 2),
        ("yolo_dataset/annotations", "YOLO", 1, 2),
        ("yolo_dataset/labels", "YOLO", 2, 4),
        ("yolo_dataset/strict", "YOLO", 1, 2),
        ("../../bccd", "Pascal VOC", 364, 4888),
    ],
)
def test_third_party_exports_are_read_completely(
    public_data, source, format, image_count, box_count
):
    dataset = read_dataset(public_data / "formats/datumaro" / source)
    assert (dataset.format, len(dataset)) == (format, image_count)
    assert sum(len(sample.boxes or ()) for sample in dataset.samples) == box_count


@pytest.mark.parametrize(
    ("source", "keyword"),
    [
        ("coco_dataset/coco_captions", "captions"),
        ("coco_dataset/coco_image_info", "annotations"),
        ("kaggle_dataset/image_csv_det", "ann.csv, ann2.csv, ann3.csv"),
        ("voc_dataset/voc_dataset2", "--images"),
    ],
)
def test_unusable_exports_are_rejected(public_data, source, keyword):
    with pytest.raises(FoveateError) as raised:
        read_dataset(public_data / "formats/datumaro" / source)
    assert keyword in raised.value.cause + raised.value.remedy


@pytest.mark.parametrize("table", ["ann.csv", "ann2.csv", "ann3.csv"])
def test_kaggle_box_encodings_agree(public_data, table):
    dataset = read_dataset(public_data / "formats/datumaro/kaggle_dataset/image_csv_det" / table)
    assert [
        [(box.class_name, *box.xyxy) for box in sample.boxes] for sample in dataset.samples
    ] == [
        [("dog", 0, 1, 1, 2), ("cat", 1, 2, 3, 3)],
        [("cat", 0, 0, 1, 1)],
        [("dog", 0, 2, 2, 4), ("dog", 0, 0, 1, 1), ("cat", 1, 1, 2, 2)],
    ]


def test_voc_and_its_coco_conversion_have_the_same_boxes(public_data):
    converted = read_labels(public_data / "voc07-candidates/trainval-truth.json.gz")
    boxes = {sample.path.name: sample.boxes for sample in converted.samples}
    for sample in read_dataset(public_data / "voc07-small").samples:
        assert [(box.class_name, box.xyxy, box.difficult) for box in sample.boxes] == [
            (box.class_name, box.xyxy, box.crowd) for box in boxes[sample.path.name]
        ]


@pytest.mark.slow
def test_reader_cases_pass(public_data):
    script = public_data.with_name("cases") / "run-cases"
    if not script.is_file():
        pytest.skip("the reader cases are not beside this checkout")
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": search_path}
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
