"""Fitting one enrolled class to the boxes of a few images."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foveate.console import logger
from foveate.data.dataset import Dataset
from foveate.engine.feature_extractor import FeatureExtractor, list_image_files
from foveate.errors import FoveateError
from foveate.models.detector.enrolled import EnrolledNetwork, normalize_patches
from foveate.models.detector.necks import DetectorInput
from foveate.models.detector.network import DetectorNetwork
from foveate.models.multi_layer import GRID_STRIDE
from foveate.nn.few_shot_box import FewShotBoxScorer, fit_patch_classifier
from foveate.ops.boxes import (
    compute_box_areas,
    compute_intersections,
    compute_iou,
    get_box_sizes,
    shift_box_edges,
)
from foveate.ops.candidates import pad_batch
from foveate.ops.regions import get_patch_centers
from foveate.ops.roi_align import align_regions
from foveate.tasks.detect.extractor import GlanceExtractor
from foveate.tasks.detect.views import LabeledView, ViewLoader

_MAX_VIEW_COUNT, _MAX_BOXES_PER_VIEW, _MAX_NEGATIVES_PER_VIEW = 50, 40, 200
_POINTS_PER_SIDE = 5
_BORDER_FRACTION = 0.15  # The border of a box is mostly background.
_MAX_BOUNDARY_FRACTION, _HALF_BOUNDARY_VIEW_COUNT = 0.72, 2
_MIN_MATCH_IOU = 0.2
_MIN_SCORE, _MAX_SCORE = 0.02, 0.98


class EnrolledClass(NamedTuple):
    """One row of each argument of `FewShotBoxScorer`."""

    weights: Tensor
    bias: Tensor
    exponent: Tensor
    edge_offsets: Tensor


def create_scorer(classes: Sequence[EnrolledClass]) -> FewShotBoxScorer:
    return FewShotBoxScorer(*map(torch.stack, zip(*classes, strict=True)))


@dataclass(frozen=True)
class ClassFitter:
    """Fits classes on the frozen features of `extractor`, and the boxes that `network` proposes."""

    extractor: FeatureExtractor
    network: DetectorNetwork

    @property
    def channel_count(self) -> int:
        # Of a transformer's four depths, the last alone generalizes best from a few examples.
        backbone = self.extractor.get_backbone()
        return backbone.channels // (4 if backbone.is_transformer else 1)

    def sample_patches(self, features: Tensor, count: int) -> Tensor:
        """Return up to `count` rows of the backbone's `features` [N, D], normalized."""
        rows = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:count]
        return normalize_patches(self.network, features[rows], self.channel_count)

    def fit_class(
        self, name: str, dataset: Dataset, background: Tensor, threshold: float
    ) -> EnrolledClass:
        """Return the class, calibrated so that its decision boundary is at `threshold`."""
        views = list(islice(self._iterate_positive_views(name, dataset), _MAX_VIEW_COUNT))
        if not views:
            cause = f"has no usable box of {name}"
            remedy = "Label some that have an area, and are not difficult or a crowd"
            raise FoveateError(dataset.source, cause, remedy)
        positives, negatives = map(torch.cat, zip(*map(self._split_patches, views), strict=True))
        logger.info(f"Enrolling {name} from {len(views)} images or windows.")
        weights, bias = fit_patch_classifier(positives, negatives, background.to(positives))
        enrolled_class = EnrolledClass(weights.cpu(), bias.cpu(), torch.ones(()), torch.zeros(4))

        network = EnrolledNetwork(self.network, create_scorer([enrolled_class]))
        matches = [_match_objects(network, view) for view in views]
        scores, offsets = map(torch.cat, zip(*matches, strict=True))
        if not len(scores):
            cause = f"the detector proposes no box near any example of {name}"
            raise FoveateError(dataset.source, cause, "Train it again with the new class")
        # New images score lower than the fitted examples, and much lower if those are few.
        fraction = _MAX_BOUNDARY_FRACTION * len(views) / (len(views) + _HALF_BOUNDARY_VIEW_COUNT)
        boundary = fraction * float(scores.median())
        threshold, boundary = (min(max(x, _MIN_SCORE), _MAX_SCORE) for x in (threshold, boundary))
        exponent = torch.tensor(math.log(threshold, boundary))
        return enrolled_class._replace(exponent=exponent, edge_offsets=offsets.quantile(0.5, dim=0))

    def _iterate_positive_views(self, name: str, dataset: Dataset) -> Iterator[LabeledView]:
        """Yield the views with an object of the class. With glimpses, those are windows."""
        loader, rows = ViewLoader(self.extractor, [name]), list(enumerate(dataset.samples))
        files, view = list_image_files(dataset), self.extractor.views[0]
        random.Random(0).shuffle(rows)
        for index, sample in rows:
            if name not in sample.tags:
                continue
            image = self.extractor.load_image(files[index], [view])
            if isinstance(self.extractor, GlanceExtractor):
                indices = loader.find_object_windows(sample)[1].tolist()
                views = (loader.load_window(image, sample, x) for x in indices)
            else:
                views = (x for x in [loader.load_image(image, sample, view)])
            yield from (x for x in views if len(_select_visible_boxes(x)))

    def _split_patches(self, view: LabeledView) -> tuple[Tensor, Tensor]:
        """Return patches [N, D] from the interior of the boxes, and from outside all of them."""
        feature_map, device = view.entry["feature_map"].cpu(), self.network.device
        margins = _BORDER_FRACTION * torch.tensor([1, 1, -1, -1])
        boxes = shift_box_edges(_select_visible_boxes(view), margins)
        boxes = boxes[None, :_MAX_BOXES_PER_VIEW].to(device)
        patches = normalize_patches(self.network, feature_map[None], self.channel_count)
        regions = align_regions(patches.movedim(3, 1), boxes, _POINTS_PER_SIDE, GRID_STRIDE, 1)
        positives = regions[0].unflatten(1, (self.channel_count, -1)).mT.flatten(0, 1)

        height, width, _ = feature_map.shape
        points = get_patch_centers(height, width) * GRID_STRIDE * torch.tensor([width, height])
        overlaps = compute_intersections(torch.cat([points, points + 1], 1), view.targets.boxes)
        negatives = feature_map.flatten(0, 1)[~overlaps.any(1)]
        negatives = self.sample_patches(negatives, _MAX_NEGATIVES_PER_VIEW)
        return functional.normalize(positives), negatives


@torch.no_grad()
def _match_objects(network: EnrolledNetwork, view: LabeledView) -> tuple[Tensor, Tensor]:
    """Return the score [M] of each object's top candidate, and its edges' offsets [M, 4]."""
    inputs = (view.entry[name][None].to(network.device) for name in ("pixels", "feature_map"))
    candidates = network(DetectorInput(*inputs)).list_candidates()[0].to(torch.device("cpu"))
    boxes, scores, labels = (pad_batch([x])[0] for x in candidates[:3])
    targets = _select_visible_boxes(view)
    is_match = (compute_iou(targets, boxes) >= _MIN_MATCH_IOU) & (labels == network.class_count)
    scores, indices = (is_match * scores).max(1)
    offsets = (targets - boxes[indices]) / get_box_sizes(boxes[indices]).repeat(1, 2)
    return scores[scores > 0], offsets[scores > 0]


def _select_visible_boxes(view: LabeledView) -> Tensor:
    """Return the parts of the evaluated boxes that lie in the view."""
    limits = torch.tensor(view.entry["pixels"].shape[1::-1]).repeat(2)
    boxes = view.targets.boxes[view.targets.is_evaluated].clamp(min=0).minimum(limits)
    return boxes[compute_box_areas(boxes) > 0]
