"""The features and targets of one view of a labeled image: the whole image, or a window."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.cache.feature_cache import CacheEntry
from foveate.data.dataset import Sample
from foveate.engine.feature_extractor import FeatureExtractor, ImageInput, View
from foveate.metrics.detection import create_box_targets
from foveate.models.detector.windows import WindowGrid, get_patch_indices
from foveate.models.multi_layer import GRID_STRIDE
from foveate.nn import Truth
from foveate.ops.boxes import compute_intersections, flip_boxes
from foveate.tasks.detect.extractor import GlanceExtractor


class LabeledView(NamedTuple):
    """A view's pixels and features, and the `targets` in those pixels."""

    entry: CacheEntry
    targets: Truth


@dataclass(frozen=True)
class ViewLoader:
    """Loads views whose targets are the objects of `classes`."""

    extractor: FeatureExtractor
    classes: Sequence[str]

    def load_image(self, image: ImageInput, sample: Sample, view: View) -> LabeledView:
        [entry] = self.extractor.extract_features([image], view)
        size = torch.tensor(entry["pixels"].shape[1::-1])
        targets = self.create_targets(sample, size)
        if view.horizontal_flip:
            targets = targets._replace(boxes=flip_boxes(targets.boxes, int(size[0])))
        return LabeledView(entry, targets)

    def load_window(self, image: ImageInput, sample: Sample, window_index: int) -> LabeledView:
        assert sample.size and isinstance(self.extractor, GlanceExtractor)
        grid = self.extractor.make_grid(*sample.size)
        window = grid.windows[window_index, None]
        [entry] = self.extractor.extract_windows([image], window)
        targets = self.create_targets(sample, grid.size)
        targets = targets.select_rows(compute_intersections(window, targets.boxes)[0] > 0)
        boxes = targets.boxes - window[:, :2].repeat(1, 2)
        return LabeledView(entry, targets._replace(boxes=boxes))

    def find_object_windows(self, sample: Sample) -> tuple[WindowGrid, Tensor]:
        """Return the image's grid, and the indices of the windows that own an object's center."""
        assert sample.size and isinstance(self.extractor, GlanceExtractor)
        grid, reduction = self.extractor.make_grid(*sample.size), self.extractor.layout.reduction
        targets = self.create_targets(sample, grid.size / reduction)
        width, height = (grid.size.long() // (reduction * GRID_STRIDE)).tolist()
        patch_indices = get_patch_indices(targets.boxes[targets.is_evaluated], height, width)
        return grid, grid.owners[patch_indices].unique()

    def create_targets(self, sample: Sample, size: Tensor) -> Truth:
        """Return the targets in the pixels of the image, resized to `size` (width, height)."""
        targets = create_box_targets(sample, self.classes)
        factors = size / torch.tensor(sample.size)
        return targets._replace(boxes=targets.boxes * factors.repeat(2))
