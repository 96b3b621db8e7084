import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from relation_reference import create_random_boxes

from foveate.metrics.detection import CocoPrecision, MatchStatus
from foveate.metrics.thresholds import ThresholdTarget
from foveate.nn import Survivors, Truth


def create_detections(boxes, scores, labels=None):
    boxes, scores = torch.as_tensor(boxes).float().reshape(-1, 4), torch.as_tensor(scores).float()
    labels = torch.zeros(len(scores)).long() if labels is None else labels
    return Survivors(boxes, scores, labels, torch.arange(len(scores)))


def convert_to_coco_rows(images, **columns):
    return [
        {"image_id": index, "category_id": int(image.labels[row]), "bbox": [x, y, u - x, v - y]}
        | {"area": (u - x) * (v - y)}
        | {name: column(image)[row].item() for name, column in columns.items()}
        for index, image in enumerate(images)
        for row, (x, y, u, v) in enumerate(image.boxes.tolist())
    ]


@pytest.mark.parametrize("seed", range(3))
def test_ap_equals_pycocotools_with_crowds_and_difficult_boxes(seed):
    torch.manual_seed(seed)
    targets, detections = [], []
    for count in torch.randint(0, 9, (30,)).tolist():
        boxes, labels = create_random_boxes(count, count + seed), torch.randint(3, (count,))
        targets.append(Truth(boxes, labels, torch.rand(count) < 0.1, torch.rand(count) < 0.1))
        noisy = torch.cat(
            [boxes.repeat(2, 1) + 4 * torch.randn(2 * count, 4), create_random_boxes(2)]
        )
        labels = torch.cat([labels, labels, torch.randint(4, (2,))])
        detections.append(create_detections(noisy, torch.rand(len(noisy)), labels))
    ground_truth = COCO()
    annotations = convert_to_coco_rows(
        targets, iscrowd=lambda image_targets: (~image_targets.is_evaluated).long()
    )
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(30)],
        "categories": [{"id": index} for index in range(4)],
        "annotations": [row | {"id": index} for index, row in enumerate(annotations, 1)],
    }
    ground_truth.createIndex()
    evaluator = COCOeval(
        ground_truth,
        ground_truth.loadRes(convert_to_coco_rows(detections, score=lambda p: p.scores)),
        "bbox",
    )
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()

    precision = CocoPrecision.from_detections(detections, targets, 4)
    actual = [*precision.compute_ap_metrics().values(), *precision.summarize_by_size().values()]
    assert actual == pytest.approx([value for value in evaluator.stats[:6] if value >= 0])


def test_400_exact_detections_have_ap_one():
    corners = 20.0 * torch.cartesian_prod(torch.arange(20), torch.arange(20))
    image_targets = Truth.plain(torch.cat([corners, corners + 10], 1), torch.zeros(400).long())
    detections = create_detections(image_targets.boxes, torch.linspace(0.5, 1, 400))
    assert (
        CocoPrecision.from_detections([detections], [image_targets], 1).compute_ap_metrics()["AP"]
        == 1
    )


def test_ap_is_zero_without_detections_and_absent_without_targets():
    image_targets, no_detections = (
        Truth.plain(create_random_boxes(2), torch.zeros(2).long()),
        create_detections([], []),
    )
    assert (
        CocoPrecision.from_detections([no_detections], [image_targets], 1).compute_ap_metrics()[
            "AP"
        ]
        == 0
    )
    assert (
        CocoPrecision.from_detections(
            [no_detections], [Truth.plain(no_detections.boxes, no_detections.labels)], 1
        ).compute_ap_metrics()
        == {}
    )


def test_errors_are_counted_by_type_and_difficult_or_crowd_boxes_are_ignored():
    boxes = torch.tensor([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [0, 50, 90, 90.0]])
    image_targets = Truth(boxes, torch.zeros(4).long(), torch.arange(4) == 2, torch.arange(4) == 3)
    in_crowd, background = [[5, 55, 15, 65], [25, 55, 35, 65]], [70, 0, 80, 10]
    detections = create_detections(
        [[0, 0, 10, 10], [0, 0, 10, 11], [40, 0, 50, 10], *in_crowd, background],
        [0.9, 0.8, 0.9, 0.9, 0.9, 0.6],
    )
    matches = MatchStatus.from_detections([detections], [image_targets], 1)
    expected = {"precision": 1 / 3, "recall": 0.5, "misses": 1, "duplicates": 1, "false_boxes": 1}
    assert matches.compute_metrics(0.5) == pytest.approx(expected)
    assert (
        matches.fit_threshold(ThresholdTarget())
        == matches.fit_threshold(ThresholdTarget(recall=0.99))
        == pytest.approx(0.85)
    )


def test_voc_ap_equals_a_worked_example():
    image_targets = Truth.plain(
        torch.tensor([[x, 0, x + 9, 9.0] for x in (0, 20, 40, 60)]), torch.zeros(4).long()
    )
    false_positive = [0, 50, 9, 59]
    detections = create_detections(
        [[0, 0, 9, 9], false_positive, false_positive, [20, 0, 29, 9], [40, 0, 49, 9]],
        [9, 8, 7, 6, 5],
    )
    # Precision 1 up to recall 0.25, and at best 0.6 from there up to 0.75.
    expected = 0.25 + 0.5 * 0.6, (3 + 5 * 0.6) / 11
    curve = MatchStatus.from_detections([detections], [image_targets], 1).compute_curves()[0]
    actual = curve.compute_ap(interpolate=True), curve.compute_11_point_ap()
    assert actual == pytest.approx(expected)
