"""Selecting the glance size, the scales and the budget on validation, against a single pass."""

import math
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.console import logger
from foveate.data.groups import get_group_indices
from foveate.data.image import ImageLoader, read_upright_size
from foveate.engine.feature_extractor import ImageFile
from foveate.engine.trainer import Trainer
from foveate.errors import FoveateError
from foveate.models.backbone import Backbone
from foveate.models.glimpse import GlimpseLayout
from foveate.nn import GlimpsePolicy
from foveate.nn.glimpse_policy import PolicyKind
from foveate.tasks.glimpses.extractor import WindowExtractor
from foveate.tasks.glimpses.layouts import ImageSizes, keep_scales, list_layouts
from foveate.tasks.glimpses.objectives import LabeledImages
from foveate.tasks.glimpses.training import GlimpseTrainer, SearchAbortedError, TrainingOptions

_IMAGES_PER_CLASS, _MAX_IMAGE_COUNT_RATIO = 50, 5
_MEASURED_IMAGE_COUNT, _BOOTSTRAP_COUNT = 200, 200

type Metric = Callable[[Tensor, Tensor], float]
"""Maps scores [N, C] and targets [N, C] to a fraction. Higher is better."""


class Candidate(NamedTuple):
    """A model's validation `scores` [N, C], and the mean number of pixels that it encodes."""

    scores: Tensor
    pixel_count: float
    name: str


def create_labeled_images(
    files: Sequence[ImageFile],
    targets: Tensor,
    groups: Sequence[Hashable],
    options: TrainingOptions,
) -> LabeledImages:
    """Return the images in a shuffled order in which any prefix has the rare classes too.

    The images of one of `groups` share a fold.
    """
    generator = random.Random(options.task.training.seed)
    folds = torch.zeros(len(files), dtype=torch.long)
    order = torch.tensor(generator.sample(range(len(files)), len(files)), dtype=torch.long)
    is_positive = targets[order] == 1
    ranks = is_positive.cumsum(0, dtype=torch.int32).masked_fill(~is_positive, len(files)).amin(1)
    rows = order[(ranks > _IMAGES_PER_CLASS // 5).byte().argsort(stable=True)].tolist()
    for index, group in enumerate(get_group_indices([groups[row] for row in rows])):
        folds[group] = index % options.glimpses.fold_count
    return LabeledImages([files[row] for row in rows], targets[rows], folds)


@contextmanager
def _report_aborted_search(consequence: str) -> Iterator[None]:
    try:
        yield
    except SearchAbortedError as error:
        logger.warning(f"{consequence}, since {error}.")


@dataclass
class GlimpseSearch:
    """Trains a glimpse network on `training`, and measures it on `validation`."""

    glimpse_trainer: GlimpseTrainer
    glance_data: LabeledImages
    training: LabeledImages
    validation: LabeledImages
    mean_glimpse_count: float = 0

    @property
    def layout(self) -> GlimpseLayout:
        return self.glimpse_trainer.extractor.layout

    def compare_with_baseline(
        self, scores: Tensor, baseline: Candidate, metric: Metric, name: str
    ) -> bool:
        """Return whether the glimpses' validation `scores` beat `baseline`, and log the choice.

        Their gain in `metric`, net of the price of their cost, must exceed one standard error.
        """
        settings, targets = self.glimpse_trainer.options.glimpses, self.validation.targets

        def compute_gain(rows: Tensor) -> float:
            baseline_metric = metric(baseline.scores[rows], targets[rows])
            return metric(scores[rows], targets[rows]) - baseline_metric

        generator, count = torch.Generator().manual_seed(0), len(targets)
        resamples = torch.randint(count, (_BOOTSTRAP_COUNT, count), generator=generator)
        standard_error = float(torch.tensor([*map(compute_gain, resamples)]).std())
        gain = compute_gain(torch.arange(count))
        cost_ratio = self.layout.count_pixels(self.mean_glimpse_count) / baseline.pixel_count
        is_better = gain - settings.metric_price * math.log2(cost_ratio) > standard_error
        is_selected = is_better or settings.mode == "always"
        (height, width), scales = self.layout.glance_size, ", ".join(map(str, self.layout.scales))
        logger.info(
            f"A glance of {width} x {height} px and up to {self.layout.max_count} glimpses "
            f"({self.mean_glimpse_count:.1f} on average) at the scales {scales} have a validation "
            f"{name} of {metric(scores, targets):.1%}: {100 * gain:+.1f} ± "
            f"{100 * standard_error:.1f} points against {baseline.name}, at {cost_ratio:.2f} "
            f"times its cost. Selected: {'glimpses' if is_selected else baseline.name}."
        )
        if is_selected and self.layout.max_count:
            with _report_aborted_search("The controls are not measured"):
                self._log_controls(metric, name)
        return is_selected

    def refit_network(self) -> None:
        """Continue training on the training and validation images together."""
        data = self.training.concatenate_rows(self.validation)
        logger.info(f"Refitting the glimpses on {len(data.files)} images.")
        with _report_aborted_search("The glimpses are not refitted"):
            glance_data = self.glance_data.concatenate_rows(self.validation)
            self.glimpse_trainer.run_round("refit", data, glance_data)

    def select_scales(self, image_sizes: ImageSizes) -> None:
        trainer = self.glimpse_trainer
        counts = trainer.compute_rollouts(self.validation).selections.sum((0, 1))
        usage = {scale: counts[mask].sum() for scale, mask in trainer.get_scale_masks().items()}
        min_count = min(
            trainer.options.glimpses.min_scale_usage * counts.sum(), max(usage.values())
        )
        scales = [scale for scale, count in usage.items() if count >= min_count]
        scales = scales if counts.any() else scales[:1]  # The coarsest decodes the fewest pixels.
        trainer.set_layout(keep_scales(self.layout, scales, image_sizes))

    def select_budget(self) -> None:
        """Lower the budget where that loses no reward, by a margin of one standard error."""
        trainer = self.glimpse_trainer
        rollouts = trainer.compute_rollouts(self.validation)
        charges = trainer.options.glimpses.price * rollouts.glimpse_counts
        costs = rollouts.compute_losses(self.validation.targets) + charges
        stds, means = torch.std_mean(costs - costs[:, -1:], dim=0, correction=0)
        is_sufficient = means + stds / math.sqrt(len(costs)) <= 0
        budget = int(is_sufficient.byte().argmax())
        self.mean_glimpse_count = float(rollouts.glimpse_counts[:, budget].mean())
        trainer.set_layout(replace(self.layout, max_count=budget))

    def _log_controls(self, metric: Metric, name: str) -> None:
        trainer, validation = self.glimpse_trainer, self.validation
        rollouts = {"the policy": trainer.compute_rollouts(validation, 1)}
        channels, device = trainer.network.policy.saliency_head.in_features, trainer.trainer.device
        kinds: dict[str, PolicyKind] = {"untrained": "evidence", "random": "random"}
        for control, kind in kinds.items():
            network = deepcopy(trainer.network)
            network.policy = GlimpsePolicy(channels, kind).to(device)
            network.policy.reset_cue(trainer.initial_cue)
            rollouts[control] = trainer.compute_rollouts(validation, 1, network=network)
        counts = rollouts["the policy"].selections.sum((0, 1))
        is_most_frequent = torch.arange(len(counts)) == counts.argmax()
        rollouts["a fixed window"] = trainer.compute_rollouts(validation, 1, is_most_frequent)
        values = {key: metric(x.logits[:, -1], validation.targets) for key, x in rollouts.items()}
        texts = ", ".join(f"{key} {value:.1%}" for key, value in values.items())
        logger.info(f"Validation {name} with one glimpse: {texts}.")


def search_glimpses(
    trainer: Trainer,
    options: TrainingOptions,
    create_backbone: Callable[[], Backbone],
    image_loader: ImageLoader,
    training: LabeledImages,
    validation: LabeledImages,
) -> GlimpseSearch | None:
    """Return the finished search, or None if glimpses do not apply or the search is aborted."""
    settings, class_count = options.glimpses, training.targets.shape[1]
    sizes = [read_upright_size(file.path) for file in training.files[:_MEASURED_IMAGE_COUNT]]
    try:
        # The first call saves loading a backbone for small images.
        if not list_layouts(settings, sizes, patch_size=1):
            cause = "is always, but the images are too small for a window to add pixels"
            raise FoveateError("setting glimpses.mode", cause, "Lower glimpses.glance_sizes")
        backbone = create_backbone()
        layouts = list_layouts(settings, sizes, backbone.patch_size)
        extractors = (WindowExtractor(image_loader, backbone, layout) for layout in layouts)
        candidates = [GlimpseTrainer(trainer, options, x, class_count) for x in extractors]
    except FoveateError:  # Some backbones take only one input size.
        if settings.mode == "always":
            raise
        return None
    logger.info("Trying glimpses at the original pixels. glimpses.mode=never skips this.")
    max_image_count = _MAX_IMAGE_COUNT_RATIO * settings.image_count
    image_count = min(max(settings.image_count, _IMAGES_PER_CLASS * class_count), max_image_count)
    glance_data = training.select_prefix(2 * max_image_count)
    training, validation = (x.select_prefix(image_count) for x in (training, validation))
    with _report_aborted_search("No glimpses are used"):
        search = GlimpseSearch(
            _select_glance(candidates, glance_data, validation), glance_data, training, validation
        )
        for index in range(settings.rounds):
            search.glimpse_trainer.run_round(str(index + 1), training)
        search.select_scales(sizes)
        search.select_budget()
        return search
    return None


def _select_glance(
    candidates: Sequence[GlimpseTrainer], training: LabeledImages, validation: LabeledImages
) -> GlimpseTrainer:
    """Train each candidate's glance, and return the one with the lowest loss plus price."""
    glimpse_area = max(x.extractor.layout.glimpse_size for x in candidates) ** 2

    def compute_cost(candidate: GlimpseTrainer) -> float:
        layout = candidate.extractor.layout
        candidate.train_glance("glance-{1}x{0}".format(*layout.glance_size), training)
        losses = candidate.compute_rollouts(validation, 0).compute_losses(validation.targets)
        price = candidate.options.glimpses.price * layout.count_pixels(0.0) / glimpse_area
        return float(losses.mean()) + price

    return min(candidates, key=compute_cost)
