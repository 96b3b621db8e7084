"""The stages that glimpses add to a detector's training."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from foveate import distributed
from foveate.console import logger, track_progress
from foveate.data.dataset import Dataset, Sample
from foveate.data.parallel import map_in_threads
from foveate.engine.device import fork_seeded_rng
from foveate.engine.feature_extractor import ImageFile, ImageInput, list_image_files
from foveate.engine.time_budget import TimeFraction
from foveate.engine.trainer import Trainer
from foveate.engine.training_loop import Objective, Stage
from foveate.models.detector.windows import (
    WindowNetwork,
    sum_by_patch,
)
from foveate.nn import Candidates, Truth
from foveate.ops.boxes import compute_iou
from foveate.ops.candidates import pad_batch
from foveate.tasks.detect.candidates import CandidateGenerator
from foveate.tasks.detect.extractor import GlanceExtractor
from foveate.tasks.detect.glimpse_objectives import (
    MergeObjective,
    MergeSample,
    PolicyObjective,
    RewardSample,
)
from foveate.tasks.detect.settings import DetectSettings
from foveate.tasks.detect.views import ViewLoader

_POLICY_WINDOW_COUNT, _MERGE_WINDOW_COUNT = 1500, 600
_CONFIDENT_SCORE = 0.5


@dataclass
class GlimpseStages:
    """Trains the `window_network` of `generator`, for the objects of `classes`."""

    trainer: Trainer
    settings: DetectSettings
    generator: CandidateGenerator
    classes: Sequence[str]

    def __post_init__(self) -> None:
        extractor, network = self.generator.extractor, self.generator.window_network
        assert isinstance(extractor, GlanceExtractor) and network
        self.extractor: GlanceExtractor = extractor
        self.network: WindowNetwork = network
        self.loader = ViewLoader(extractor, self.classes)

    def encode_training_windows(
        self, training: Dataset, validation: Dataset
    ) -> dict[str | None, Tensor]:
        """Encode windows with objects and some random ones, and return their indices by digest."""
        glimpses = self.settings.glimpses
        dataset = training.with_samples([*training.samples, *validation.samples])
        validation_paths = set(validation.paths)

        def encode_windows(file: ImageFile, image: ImageInput, sample: Sample) -> Tensor:
            grid, indices = self.loader.find_object_windows(sample)
            if file.path not in validation_paths:
                max_count = math.ceil(glimpses.window_count / len(training))
            else:
                max_count = len(indices)
            with fork_seeded_rng(self.settings.training.seed, int(file.digest[:8], 16)):
                indices = indices[torch.randperm(len(indices))[:max_count]]
                if torch.rand(()) < glimpses.random_window_probability:
                    indices = torch.cat([indices, torch.randint(len(grid.windows), (1,))]).unique()
            if len(indices) and not self.extractor.cache.is_write_disabled:
                self.extractor.extract_windows([image] * len(indices), grid.windows[indices])
            return indices

        fraction = TimeFraction.SHORT_FEATURE_EXTRACTION / 2
        windows = dict(self._map_images(encode_windows, dataset, "Encoding windows", fraction))
        no_windows = torch.zeros(0, dtype=torch.long)
        return {file.digest: windows.get(file, no_windows) for file in list_image_files(dataset)}

    def fit_policy(self, training: Dataset, validation: Dataset) -> None:
        """Train the policy, and then fit the score from which it visits a window."""
        policy = self.settings.policy
        if policy.kind == "evidence" and policy.learning_rate:
            samples = self._measure_rewards(training)
            objective = PolicyObjective(self.settings, self.extractor, self.network, samples)
            self._run_stage("policy", objective, policy.learning_rate, policy.weight_decay)
        self._fit_min_score(self._measure_rewards(validation))

    def fit_removal(self, training: Dataset) -> None:
        def collect_candidates(
            file: ImageFile, image: ImageInput, sample: Sample
        ) -> tuple[MergeSample, int]:
            [(candidates, windows, size, _)] = self.generator([image])
            targets = self.loader.create_targets(sample, size)
            return MergeSample(file, candidates.to(size.device), targets), len(windows)

        if removal := self.network.removal:
            samples = self._collect_samples(collect_candidates, training, _MERGE_WINDOW_COUNT)
            objective, training_settings = (
                MergeObjective(self.settings, removal, samples),
                self.settings.training,
            )
            rate = self.settings.refit_rate_factor * training_settings.learning_rate
            self._run_stage("merging", objective, rate, training_settings.weight_decay)

    def _measure_rewards(self, dataset: Dataset) -> list[RewardSample]:
        def measure_gains(
            file: ImageFile, image: ImageInput, sample: Sample
        ) -> tuple[RewardSample, int]:
            grid, indices = self.loader.find_object_windows(sample)
            generator = replace(self.generator, fixed_windows={file.digest: indices})
            [(candidates, _, _, glance)] = generator([image])
            targets = self.loader.create_targets(sample, grid.size)
            targets = targets.select_rows(targets.is_evaluated)
            glance_targets = targets._replace(boxes=targets.boxes / self.network.layout.reduction)
            glance_quality = compute_detection_quality(glance.list_candidates()[0], glance_targets)
            gains = (compute_detection_quality(candidates, targets) - glance_quality).relu()
            proposals = glance.boxes[0].cpu(), glance.objectness[0].cpu()
            return RewardSample(file, *proposals, glance_targets.boxes, gains), len(indices)

        return self._collect_samples(measure_gains, dataset, _POLICY_WINDOW_COUNT)

    @torch.no_grad()
    def _fit_min_score(self, samples: Sequence[RewardSample]) -> None:
        score_parts, reward_parts = [], []
        for sample in samples:
            inputs = sample.load_policy_inputs(self.extractor)
            height, width, _ = inputs[0].shape
            masks = self.network.layout.make_grid(height, width).masks
            score_parts.append(self.network(*inputs)[0].cpu())
            reward_parts.append(masks @ sum_by_patch(sample.boxes, sample.gains, height, width))
        scores, rewards = torch.cat(score_parts), torch.cat(reward_parts)
        object_count = sum(len(sample.gains) for sample in samples)
        min_score = select_min_score(
            scores, rewards, self.settings.glimpses.max_loss * object_count
        )
        self.network.min_score.fill_(distributed.broadcast_value(min_score))
        is_visited = scores >= min_score
        logger.info(
            f"On validation, the policy visits {is_visited.sum() / len(samples):.1f} of "
            f"{len(scores) / len(samples):.0f} windows per image. They gain "
            f"{rewards[is_visited].sum():.1f} of {object_count} objects over the glance, and all "
            f"windows gain {rewards.sum():.1f}."
        )

    def _collect_samples[Item](
        self,
        function: Callable[[ImageFile, ImageInput, Sample], tuple[Item, int]],
        dataset: Dataset,
        max_window_count: int,
    ) -> list[Item]:
        """Collect the items of random images. `function` also returns its number of windows."""
        items, total_count = [], 0
        for _, (item, window_count) in self._map_images(
            function, dataset, None, TimeFraction.AUXILIARY
        ):
            items.append(item)
            if (total_count := total_count + max(window_count, 1)) >= max_window_count:
                break
        return items

    def _map_images[Item](
        self,
        function: Callable[[ImageFile, ImageInput, Sample], Item],
        dataset: Dataset,
        title: str | None,
        time_fraction: float,
    ) -> Iterator[tuple[ImageFile, Item]]:
        """Yield the result for each image in random order, within `time_fraction` of the time."""
        rows = list(zip(list_image_files(dataset), dataset.samples, strict=True))
        random.Random(self.settings.training.seed).shuffle(rows)

        def map_shard(
            shard: Sequence[tuple[ImageFile, Sample]],
        ) -> Iterator[tuple[ImageFile, Item]]:
            images = map_in_threads(self.extractor.load_image, (file for file, _ in shard), 1)
            for (file, sample), image in zip(shard, images, strict=True):
                yield file, function(file, image, sample)

        deadline = self.trainer.allocate_deadline(time_fraction)
        with track_progress(title, len(rows), deadline) as advance:
            for count, result in enumerate(distributed.map_across_ranks(map_shard, rows), 1):
                yield result
                advance(1)
                if count < len(rows) and distributed.is_past_deadline(deadline):
                    self.trainer.training_record.progress.search_truncated = True
                    break

    def _run_stage(self, name: str, objective: Objective, rate: float, weight_decay: float) -> None:
        overrides = {"learning_rate": rate, "weight_decay": weight_decay, "optimizer": "adamw"}
        overrides |= {"epochs": 3, "min_epoch_steps": math.ceil(self.settings.glimpses.steps / 3)}
        settings = self.settings.training.with_overrides(overrides)
        self.trainer.run_stage(Stage(name, objective, settings, 2 * TimeFraction.AUXILIARY))


def compute_detection_quality(candidates: Candidates, targets: Truth) -> Tensor:
    """Return about what each object [M] contributes to AP, from 0 if it is missed to 1.

    That is the fraction of COCO's IoU thresholds that its best candidate passes, lowered if the
    candidate is not confident.
    """
    boxes, scores, labels = (pad_batch([x.cpu()])[0] for x in candidates[:3])
    iou = compute_iou(targets.boxes, boxes) * (targets.labels[:, None] == labels)
    return (((iou - 0.45) / 0.5).clamp(0, 1) * (scores / _CONFIDENT_SCORE).clamp(max=1)).amax(1)


def select_min_score(scores: Tensor, rewards: Tensor, max_lost_reward: float) -> float:
    """Return the highest threshold on `scores` [N] that forgoes at most `max_lost_reward`.

    The limit holds for the observed `rewards` [N], of which there may be few, and for the expected
    ones, which are proportional to exp(score).
    """
    if not rewards.any():  # Then nothing shows that a window can be skipped.
        return torch.finfo().min
    scores, order = scores.sort()
    expected_rewards = rewards.sum() * scores.softmax(0)
    lost_rewards = rewards[order].cumsum(0).maximum(expected_rewards.cumsum(0))
    skipped_count = int((lost_rewards <= max_lost_reward).sum())
    return float(scores[min(skipped_count, len(scores) - 1)])
