"""Synthetic candidates with duplicates."""

import torch
from relation_reference import create_random_boxes

from foveate.nn import Candidates, Truth


def make_box_clusters(object_count=4, copies=6, seed=0, classes=2):
    generator = torch.Generator().manual_seed(seed)
    targets = Truth.plain(
        create_random_boxes(object_count, seed), torch.arange(object_count) % classes
    )
    boxes = targets.boxes.repeat_interleave(copies, 0)
    boxes = boxes + 3 * torch.randn(boxes.shape, generator=generator)
    scores = 0.05 + 0.9 * torch.rand(len(boxes), generator=generator)
    return Candidates(boxes, scores, targets.labels.repeat_interleave(copies)), targets


def scatter_scores(survivors, count):
    return torch.zeros(count).index_put([survivors.indices], survivors.scores)
