"""The objectives that train the glimpse network: its two classifiers, and then its policy."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.utils.rnn import pad_sequence

from foveate.engine.feature_extractor import ImageFile
from foveate.engine.settings import TaskSettings
from foveate.engine.training_loop import Objective
from foveate.models.backbone import BackboneOutput
from foveate.models.glimpse import GlimpseNetwork
from foveate.nn import EvidenceHead, GlimpseState, PatchHead, reinforce_loss
from foveate.nn.glimpse_policy import compute_stop_loss
from foveate.nn.tag_losses import compute_sigmoid_losses
from foveate.tables import Metrics
from foveate.tasks.glimpses.extractor import WindowExtractor
from foveate.tasks.glimpses.settings import GlimpseSettings


class LabeledImages(NamedTuple):
    """N image `files` and their `targets` [N, C], as in `nn.tag_losses`.

    `folds` [N] is each image's cross-validation fold.
    """

    files: Sequence[ImageFile]
    targets: Tensor
    folds: Tensor

    def select_rows(self, rows: Sequence[int]) -> "LabeledImages":
        rows = list(rows)
        return LabeledImages([self.files[i] for i in rows], self.targets[rows], self.folds[rows])

    def concatenate_rows(self, other: "LabeledImages") -> "LabeledImages":
        tensors = map(torch.cat, zip(self[1:], other[1:], strict=True))
        return LabeledImages([*self.files, *other.files], *tensors)

    def select_prefix(self, count: int) -> "LabeledImages":
        return LabeledImages(self.files[:count], self.targets[:count], self.folds[:count])


class _GlimpseObjective(Objective):
    """A stage that runs to its last epoch. `GlimpseSearch` validates the whole network."""

    monitor = "validation_loss"

    def __init__(self, settings: TaskSettings, extractor: WindowExtractor, data: LabeledImages):
        super().__init__(settings, [repr(extractor.layout), *(x.digest for x in data.files)])
        self.example_count = len(data.files)
        self.extractor, self.data, self.device = extractor, data, extractor.get_backbone().device

    def compute_validation_metrics(self) -> Metrics:
        return {}

    def load_glances(self, indices: list[int]) -> BackboneOutput:
        images = self.extractor.load_images(self.data.files[index] for index in indices)
        return self.extractor(images, self.extractor.views[0])

    def compute_fold_loss(
        self, logits: Tensor, indices: list[int]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss of `logits` [B, F * C], without that of each image's own fold."""
        targets, folds = (x[indices].to(self.device) for x in (self.data.targets, self.data.folds))
        losses = compute_sigmoid_losses(
            logits.unflatten(1, (-1, targets.shape[1])), targets[:, None]
        )
        is_held_out = folds[:, None] == torch.arange(losses.shape[1], device=self.device)
        loss = (losses * ~is_held_out).sum(1).mean() / (losses.shape[1] - 1)
        return loss, {"loss": loss, "held_out_loss": (losses * is_held_out).sum(1).mean()}


class GlanceObjective(_GlimpseObjective):
    """Trains the cross-fitted classifier of the glance."""

    def __init__(
        self,
        settings: TaskSettings,
        extractor: WindowExtractor,
        data: LabeledImages,
        head: EvidenceHead,
    ) -> None:
        super().__init__(settings, extractor, data)
        self.head = head

    def forward(self, indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        logits = self.head.classify_by_fold(*self.load_glances(indices)[:2]).pool_globally()
        return self.compute_fold_loss(logits, indices)


class WindowObjective(_GlimpseObjective):
    """Trains the cross-fitted classifier of the windows, from image-level labels.

    An image's logit pools all of its `patches` [n, D], which come from several of its windows.
    """

    def __init__(
        self,
        settings: TaskSettings,
        extractor: WindowExtractor,
        data: LabeledImages,
        head: PatchHead,
        patches: Sequence[Tensor],
    ) -> None:
        super().__init__(settings, extractor, data)
        self.head, self.patches = head, patches

    def forward(self, indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        bags = [self.patches[index] for index in indices]
        logits = self.head.classify_by_fold(torch.cat(bags).to(self.device).float())
        padded_logits = pad_sequence([*logits.split([*map(len, bags)])], True, -torch.inf)
        return self.compute_fold_loss(self.head.pool_patches(padded_logits), indices)


class WindowTable(NamedTuple):
    """The held-out `logits` [R, C] of the encoded windows, and their `rows` [N, K], or else -1."""

    logits: Tensor
    rows: Tensor


class PolicyObjective(_GlimpseObjective):
    """Trains the policy, the fusion and the stop, on rollouts among the windows in `table`.

    A step's reward is the decrease of the loss. Each image's first rollout is greedy, and trains
    the stop. The others are sampled, and each has the mean reward of the rest as its baseline.
    """

    def __init__(
        self,
        settings: TaskSettings,
        extractor: WindowExtractor,
        data: LabeledImages,
        network: GlimpseNetwork,
        table: WindowTable,
        glimpse_settings: GlimpseSettings,
        trains_policy: bool,
    ) -> None:
        super().__init__(settings, extractor, data)
        self.policy, self.fusion, self.stop = network.policy, network.fusion, network.stop
        vars(self)["network"] = network  # Not a submodule: its classifiers stay in eval mode.
        self.table, self.settings, self.trains_policy = table, glimpse_settings, trains_policy

    def forward(self, indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        network: GlimpseNetwork = vars(self)["network"]
        _, targets, folds = self.data.select_rows(indices)
        _, state = network.start_episode(self.load_glances(indices), folds.to(self.device))
        count, shape = self.settings.rollout_count, (len(indices), self.settings.rollout_count)
        table_rows, targets, *tensors = (
            x.to(self.device).repeat_interleave(count, 0)
            for x in (self.table.rows[indices], targets, *state)
        )
        state = GlimpseState(*tensors)
        is_greedy = torch.arange(len(targets), device=self.device) % count == 0
        logits, steps = network.fusion(state), []
        losses = [compute_sigmoid_losses(logits, targets)]
        for _ in range(self.settings.max_count):
            scores, _, continue_logits = network.score_actions(state, logits, table_rows >= 0)
            distribution = Categorical(logits=scores, validate_args=False)
            actions = scores.argmax(1).where(is_greedy, distribution.sample())
            window_logits = self.table.logits[table_rows.gather(1, actions[:, None])[:, 0]]
            state = state.add_glimpse(actions, window_logits, network.masks)
            logits = network.fusion(state)
            losses.append(compute_sigmoid_losses(logits, targets))
            steps.append((distribution.log_prob(actions), distribution.entropy(), continue_logits))

        # Each is [images, rollouts, steps].
        step_losses, log_probabilities, entropies, continue_logits = (
            torch.stack(x, 1).unflatten(0, shape) for x in (losses, *zip(*steps, strict=True))
        )
        rewards = -step_losses.detach().diff(dim=2)
        baselines = (rewards.sum(1, keepdim=True) - rewards) / (count - 1)
        sampled = (x[:, 1:].flatten(0, 1) for x in (log_probabilities, rewards, baselines))
        policy_loss = reinforce_loss(*sampled) - self.settings.entropy_bonus * entropies.mean()
        stop_loss = compute_stop_loss(continue_logits[:, 0], rewards[:, 0], self.settings.price)
        metrics = {"loss": step_losses[:, 0, -1].mean(), "reward": rewards[:, 0].sum(1).mean()}
        metrics["entropy"] = entropies.mean()
        return step_losses.mean() + policy_loss + stop_loss, metrics

    def get_learning_rates(self) -> dict[nn.Parameter, float]:
        return {} if self.trains_policy else dict.fromkeys(self.policy.parameters(), 0.0)
