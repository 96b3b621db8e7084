"""Shared by the glimpse benchmarks: controls for a trained policy, and bootstrap intervals."""

import json
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from foveate.nn import GlimpsePolicy, StopPolicy
from foveate.ops.boxes import get_centers_and_sizes

RESAMPLE_COUNT = 1000


class FixedPolicy(nn.Module):
    """Visits the windows at `indices` in order, in every image."""

    def __init__(self, indices):
        super().__init__()
        self.indices = indices

    def compute_saliency(self, patches):
        return torch.zeros_like(patches[..., 0])

    def forward(self, state, logits, windows, masks):
        scores = torch.zeros(len(logits), len(windows), device=logits.device)
        scores[:, self.indices] = torch.arange(len(self.indices), 0, -1).to(scores)
        return scores, state.unseen


def select_fixed_windows(windows, coco_path, count):
    """Return the windows of the finest scale that greedily cover the most training boxes."""
    coco = json.loads(coco_path.read_text())
    sizes = {image["id"]: [image["width"], image["height"]] for image in coco["images"]}
    boxes = torch.tensor([x["bbox"] for x in coco["annotations"]])
    scales = torch.tensor([sizes[x["image_id"]] for x in coco["annotations"]])
    starts, ends = boxes[:, :2] / scales, (boxes[:, :2] + boxes[:, 2:]) / scales
    covers = ((windows[:, None, :2] <= starts) & (ends <= windows[:, None, 2:])).all(2)
    covers &= get_finest_mask(windows)[:, None]
    indices = []
    for _ in range(count):
        indices.append(int(covers.sum(1).argmax()))
        covers &= ~covers[indices[-1]]
    return indices


def get_finest_mask(windows):
    widths = get_centers_and_sizes(windows)[1][:, 0]
    return widths < 1.01 * widths.min()


def create_controls(network, coco_path=None):
    """Return each policy by name. The first is the trained one."""
    channels, device = network.policy.saliency_head.in_features, network.windows.device
    policies = {
        "trained policy": network.policy,
        "untrained policy": GlimpsePolicy(channels).to(device),
        "random windows": GlimpsePolicy(channels, "random").to(device),
    }
    if coco_path:
        indices = select_fixed_windows(network.windows.cpu(), coco_path, network.layout.max_count)
        policies["best fixed windows"] = FixedPolicy(indices)
    return policies


@contextmanager
def use_policy_without_stop(network, policy):
    """An untrained `StopPolicy` never stops, so every image takes its whole budget."""
    originals = network.policy, network.stop
    network.policy, network.stop = policy, StopPolicy().to(network.windows.device)
    try:
        yield
    finally:
        network.policy, network.stop = originals


def bootstrap_metric(metric, scores_by_seed, targets):
    """Return the mean of `metric` over seeds: on all images, then on each resample of them."""
    count = len(targets)
    resamples = np.random.default_rng(0).integers(count, size=(RESAMPLE_COUNT, count))
    return np.array(
        [
            np.mean([metric(scores[rows], targets[rows]) for scores in scores_by_seed])
            for rows in (np.arange(count), *resamples)
        ]
    )


def format_bootstrap(values, sign=""):
    low, high = 100 * np.quantile(values[1:], [0.025, 0.975])
    return f"{100 * values[0]:{sign}.1f} ({low:{sign}.1f} to {high:{sign}.1f})"
