import torch

from foveate.ops.matching import Truth, match_boxes


def test_matching_follows_paper_assignment():
    targets = Truth.plain(torch.tensor([[0, 0, 10, 10], [0, 0, 10, 14.0]]), torch.tensor([0, 0]))
    # Box 0 has an IoU of 0.6. Box 3 loses object 0, and must not fall back to object 1.
    boxes = torch.tensor([[0, 0, 10, 6], [0, 0, 10, 10], [0, 0, 10, 10], [0, 0, 10, 11.0]])
    scores, labels = torch.tensor([[0.9, 0.95, 0.8, 0.7]]), torch.tensor([[0, 1, 0, 0]])
    matches = match_boxes(
        boxes[None], scores, labels, Truth.collate_batch([targets]), torch.tensor([0.5, 0.9])
    )
    assert matches.true_positives[0].T.tolist() == [
        [True, False, False, False],
        [False, False, True, False],
    ]
    assert matches.duplicates[0, :, 0].tolist() == [False, False, True, True]
