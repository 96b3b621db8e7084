import torch

from foveate.nn.few_shot_box import FewShotBoxScorer, fit_patch_classifier


def test_fitting_box_outscores_a_part_a_loose_box_and_the_background():
    patches = torch.tensor([0.0, 1]).repeat(1, 12, 12, 1)
    patches[0, 3:9, 3:9] = torch.tensor([1.0, 0])
    weights, bias = fit_patch_classifier(patches[0, 4, 4:8], patches[0, 0], torch.zeros(0, 2))
    scorer = FewShotBoxScorer(weights[None], bias[None], torch.ones(1), torch.zeros(1, 4))
    boxes = 16.0 * torch.tensor([[3, 3, 9, 9], [3, 3, 6, 9], [1, 1, 11, 11], [0, 0, 2, 2]])
    scores = scorer(patches, 16, boxes[None], torch.ones(1, 4)).flatten()
    assert scores[0] > 0.7 and scores[1:].max() < 0.6 * scores[0] and scores[3] < 0.02
