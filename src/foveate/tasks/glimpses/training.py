"""Training a glimpse network in rounds, which encode only the windows that the policy selects."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from foveate import distributed
from foveate.engine.feature_extractor import ImageInput
from foveate.engine.settings import TaskSettings
from foveate.engine.time_budget import TimeFraction
from foveate.engine.trainer import Trainer
from foveate.engine.training_data import fill_cache
from foveate.engine.training_loop import Objective, Stage
from foveate.models.glimpse import GlimpseLayout, GlimpseNetwork, create_glimpse_network
from foveate.nn.glimpse_policy import Cue, PolicyKind
from foveate.nn.tag_losses import compute_class_frequencies, compute_sigmoid_losses
from foveate.tasks.glimpses.extractor import WindowExtractor
from foveate.tasks.glimpses.objectives import (
    GlanceObjective,
    LabeledImages,
    PolicyObjective,
    WindowObjective,
    WindowTable,
)
from foveate.tasks.glimpses.settings import GlimpseSettings

_NORMALIZATION_IMAGE_COUNT = 64
_CUE_GLIMPSE_COUNT = 2
_POLICY_BATCH_SIZE = 16  # Each image has several rollouts.


class SearchAbortedError(Exception):
    """The time limit expired, or the cache is full. The argument is the cause."""


class Rollouts(NamedTuple):
    """The `logits` [N, T + 1, C] and `selections` [N, T, K] of a `Trajectory` for each image."""

    logits: Tensor
    selections: Tensor

    @property
    def glimpse_counts(self) -> Tensor:
        """The number of glimpses taken under each budget from 0 to T, [N, T + 1]."""
        return torch.nn.functional.pad(self.selections.sum(2).cumsum(1), (1, 0))

    def compute_losses(self, targets: Tensor) -> Tensor:
        """Return the loss under each budget, [N, T + 1]."""
        return compute_sigmoid_losses(self.logits, targets[:, None])


class TrainingOptions(NamedTuple):
    """A task's settings, and those of them that glimpses use."""

    task: TaskSettings
    glimpses: GlimpseSettings
    policy_kind: PolicyKind
    trains_policy: bool


@dataclass
class GlimpseTrainer:
    """Trains the `network` of one layout.

    Attributes:
        encoded_windows: The windows encoded so far for each image, [K], by the image's digest.
    """

    trainer: Trainer
    options: TrainingOptions
    extractor: WindowExtractor
    class_count: int
    encoded_windows: dict[str, Tensor] = field(default_factory=dict)
    initial_cue: Cue = "evidence"

    def __post_init__(self) -> None:
        self.network = self.create_network()

    def create_network(self) -> GlimpseNetwork:
        fold_count, kind = self.options.glimpses.fold_count, self.options.policy_kind
        backbone, layout = self.extractor.get_backbone(), self.extractor.layout
        return create_glimpse_network(backbone, layout, self.class_count, fold_count, kind)

    def train_glance(self, name: str, data: LabeledImages) -> None:
        deadline = self.trainer.allocate_deadline(TimeFraction.FEATURE_EXTRACTION)
        skipped_digests, _ = fill_cache(self.extractor, data.files, deadline, seed=0)
        self._check_resources(is_complete=not skipped_digests)
        head = self.network.glance_head
        images = self.extractor.load_images(data.files[:_NORMALIZATION_IMAGE_COUNT])
        features = self.extractor(images, self.extractor.views[0])
        head.fit_statistics(*features[:2], compute_class_frequencies(data.targets))
        self._run_stage(name, GlanceObjective(self.options.task, self.extractor, data, head))

    def run_round(
        self, name: str, data: LabeledImages, glance_data: LabeledImages | None = None
    ) -> None:
        """Encode more windows of `data`, and train the window classifier and then the policy.

        With `glance_data`, the glance's classifier is trained further too.
        """
        settings, network = self.options.glimpses, self.network
        if is_first_round := not self.encoded_windows:
            network.window_head.initialize_from(network.glance_head)
            self._encode_initial_windows(data)
        else:
            losses = self._encode_selected_windows(data, settings.max_count)
            hard_rows = losses.topk(round(settings.hard_fraction * len(losses))).indices.tolist()
            if hard_rows:
                self._encode_selected_windows(
                    data.select_rows(sorted(hard_rows)), 2 * settings.max_count
                )
        arguments = self.options.task, self.extractor, data
        if glance_data:
            glance_objective = GlanceObjective(*arguments[:2], glance_data, network.glance_head)
            self._run_stage(f"glance-{name}", glance_objective)
        patches = [self._select_patches(x) for x in self._iterate_window_patches(data)]
        window_objective = WindowObjective(*arguments, network.window_head, patches)
        self._run_stage(
            f"windows-{name}", window_objective, learning_rate=settings.window_learning_rate
        )
        if is_first_round:
            self._select_cue(data)
        table, trains_policy = self._compute_table(data), self.options.trains_policy
        policy_objective = PolicyObjective(*arguments, network, table, settings, trains_policy)
        self._run_stage(f"policy-{name}", policy_objective, batch_size=_POLICY_BATCH_SIZE)

    def set_layout(self, layout: GlimpseLayout) -> None:
        """Continue with the same weights, and a subset of the scales or another budget."""
        extractor, weights = self.extractor, self.network.state_dict()
        is_kept = sum(
            (mask for scale, mask in self.get_scale_masks().items() if scale in layout.scales),
            start=torch.tensor(0),
        ).bool()
        self.encoded_windows = {key: row[is_kept] for key, row in self.encoded_windows.items()}
        self.extractor = WindowExtractor(extractor.image_loader, extractor.get_backbone(), layout)
        self.network = self.create_network()
        self.network.load_state_dict(weights)

    def get_scale_masks(self) -> dict[float, Tensor]:
        """Return which windows [K] belong to each scale."""
        layout = self.extractor.layout
        counts = torch.tensor([len(grid) for grid in layout.make_window_grids()])
        scale_indices = torch.repeat_interleave(counts)
        return {scale: scale_indices == index for index, scale in enumerate(layout.scales)}

    def compute_rollouts(
        self,
        data: LabeledImages,
        fixed_count: int | None = None,
        is_allowed: Tensor | None = None,
        network: GlimpseNetwork | None = None,
        uses_folds: bool = False,
    ) -> Rollouts:
        """Return greedy rollouts. `uses_folds` gives held-out logits for training images.

        See `GlimpseNetwork.forward` for `fixed_count` and `is_allowed`.
        """
        network, device = network or self.network, self.network.windows.device
        fold_by_digest = dict(zip((x.digest for x in data.files), data.folds.tolist(), strict=True))
        is_allowed = None if is_allowed is None else is_allowed.to(device)

        def forward(images: Sequence[ImageInput]) -> Rollouts:
            folds = torch.tensor([fold_by_digest[image.digest or ""] for image in images])
            output = network(
                self.extractor.create_encoder(images),
                fixed_count=fixed_count,
                is_allowed=is_allowed,
                folds=folds.to(device) if uses_folds else None,
            )
            return Rollouts(*output.trajectory[:2])

        predictor = self.extractor.create_predictor(forward)
        deadline = self.trainer.allocate_deadline(TimeFraction.FINAL_TRAINING)
        rollouts = predictor.compute_outputs(data.files, "Encoding windows", deadline)
        self._check_resources(is_complete=len(rollouts.logits) == len(data.files))
        return rollouts

    def _encode_initial_windows(self, data: LabeledImages) -> None:
        """Encode windows for each cue and each scale, since the policy cannot compare them yet."""
        self.network.policy.reset_cue("contrast")
        self._encode_selected_windows(data, _CUE_GLIMPSE_COUNT)
        self.network.policy.reset_cue("evidence")
        masks, max_count = self.get_scale_masks().values(), self.options.glimpses.max_count
        for mask in masks:
            self._encode_selected_windows(
                data, min(max_count, math.ceil(1.5 * max_count / len(masks))), mask
            )

    def _select_cue(self, data: LabeledImages) -> None:
        def compute_loss(cue: Cue) -> float:
            self.network.policy.reset_cue(cue)
            return float(self._encode_selected_windows(data, _CUE_GLIMPSE_COUNT).mean())

        cues: list[Cue] = ["evidence", "contrast"]
        self.initial_cue = min(cues, key=compute_loss)
        self.network.policy.reset_cue(self.initial_cue)

    def _encode_selected_windows(
        self, data: LabeledImages, count: int, is_allowed: Tensor | None = None
    ) -> Tensor:
        """Encode `count` windows of each image, and return its held-out loss after them, [N]."""
        rollouts = self.compute_rollouts(data, count, is_allowed, uses_folds=True)
        for file, row in zip(data.files, rollouts.selections.any(1), strict=True):
            self.encoded_windows[file.digest] = row | self.encoded_windows.get(file.digest, False)
        return rollouts.compute_losses(data.targets)[:, -1]

    def _iterate_window_patches(self, data: LabeledImages) -> Iterator[Tensor]:
        """Yield the features of each image's encoded windows, [windows, M, D]."""
        for file in data.files:
            windows = self.network.windows[self.encoded_windows[file.digest]]
            images = [self.extractor.load_image(file)] * len(windows)
            yield self.extractor.encode_windows(images, windows).feature_map.flatten(1, 2)

    @torch.no_grad()
    def _select_patches(self, patches: Tensor) -> Tensor:
        """Return the patches of each window that dominate its logits, as float16 [n, D]."""
        logits = self.network.window_head(patches).amax(2)
        indices = logits.topk(min(self.options.glimpses.patch_count, logits.shape[1])).indices
        return patches.take_along_dim(indices[..., None], 1).flatten(0, 1).half().cpu()

    @torch.no_grad()
    def _compute_table(self, data: LabeledImages) -> WindowTable:
        head, folds = self.network.window_head, data.folds.to(self.trainer.device)
        logits = [
            head.pool_patches(head(patches, fold.expand(len(patches))))
            for patches, fold in zip(self._iterate_window_patches(data), folds, strict=True)
        ]
        is_encoded = torch.stack([self.encoded_windows[file.digest] for file in data.files])
        rows = is_encoded.flatten().cumsum(0).view_as(is_encoded) - 1
        return WindowTable(torch.cat(logits), rows.masked_fill(~is_encoded, -1))

    def _run_stage(self, name: str, objective: Objective, **overrides: float) -> None:
        settings = self.options.glimpses.create_stage_settings(self.options.task.training.seed)
        stage = Stage(name, objective, settings.with_overrides(overrides), TimeFraction.AUXILIARY)
        self.trainer.run_stage(stage)

    def _check_resources(self, is_complete: bool) -> None:
        ranks, is_full = range(distributed.get_world_size()), self.extractor.cache.is_write_disabled
        if any([*distributed.map_across_ranks(lambda shard: (is_full for _ in shard), ranks)]):
            raise SearchAbortedError("the feature cache is full")
        if not is_complete:
            self.trainer.training_record.progress.search_truncated = True
            raise SearchAbortedError("the time limit is too short")
