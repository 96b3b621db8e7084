import torch
from relation_reference import create_random_boxes
from torch.testing import assert_close

from foveate.nn import Candidates
from foveate.nn.duplicate_removal import DEFAULT_RULE
from foveate.tasks.boxes.postprocessing import suppress_duplicates


def create_candidates(count):
    return Candidates(create_random_boxes(count), torch.rand(count), torch.randint(3, (count,)))


def test_rule_is_unaffected_by_autocast():
    torch.manual_seed(0)
    candidates = create_candidates(50)
    images = [candidates._replace(boxes=candidates.boxes + 1000.3)]
    with torch.autocast("cpu"):
        actual = DEFAULT_RULE(images)
    assert_close(actual, DEFAULT_RULE(images))


def test_candidate_limit_keeps_top_scores_in_any_batch(monkeypatch, capsys):
    monkeypatch.setattr("foveate.tasks.boxes.postprocessing.MAX_CANDIDATES", 1000)
    torch.manual_seed(0)
    images = [create_candidates(10_000) for _ in range(8)]
    batched = suppress_duplicates(DEFAULT_RULE, images)
    assert "top 1000" in capsys.readouterr().err
    for image, actual in zip(images, batched, strict=True):
        [expected] = suppress_duplicates(DEFAULT_RULE, [image.select_top(1000)])
        assert_close(actual.boxes, expected.boxes)
