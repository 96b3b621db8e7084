"""The tagger's training objective: a classification loss, plus REINFORCE for RARL's steps."""

import torch
from torch import Tensor, nn

from foveate.data.dataset import Dataset
from foveate.engine.feature_extractor import FeatureExtractor, View, list_image_files, sample_files
from foveate.engine.resident_features import ResidentFeatures
from foveate.engine.training_loop import Objective
from foveate.metrics.tagging import compute_mean_ap
from foveate.models.tagger import FeatureCrop
from foveate.nn import (
    Episode,
    Evidence,
    reinforce_loss,
    returns_to_go,
    sigmoid_loss,
    soft_recall_gains,
    softmax_loss,
    terminal_recall,
)
from foveate.nn.tag_losses import compute_class_frequencies
from foveate.tables import Metrics
from foveate.tasks.tag.network import create_crop, create_network, create_predictor, get_view
from foveate.tasks.tag.settings import TagSettings

_LOSSES = {"sigmoid": sigmoid_loss, "softmax": softmax_loss}
_REWARDS = {"gain": soft_recall_gains, "terminal": terminal_recall}
_NORMALIZATION_IMAGE_COUNT = 64


class TagObjective(Objective):
    """Creates a tagger network, and computes its training loss and validation mAP."""

    def __init__(
        self,
        settings: TagSettings,
        extractor: FeatureExtractor,
        training: Dataset,
        validation: Dataset | None = None,
    ) -> None:
        files = list_image_files(training)
        super().__init__(settings, [file.digest for file in files])
        self.settings, self.files, self.validation = settings, files, validation
        self.monitor = f"validation_{settings.teacher.get_metric_name('mAP')}"
        self.classes = training.classes
        self.targets = torch.from_numpy(training.to_tag_matrix(self.classes))
        self.extractor, self.features = extractor, ResidentFeatures(extractor, files)
        self.tuned_backbones = None if extractor.is_frozen else extractor.backbones
        self.network = create_network(settings, extractor, len(self.classes))
        self._fit_statistics()

    def forward(self, indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        crops = [self._sample_crop(index) for index in range(len(self.network.heads))]
        features = [self.features.load_batch(indices, get_view(self.extractor, x)) for x in crops]
        targets = self.targets[indices].to(self.features.device)
        episodes = map(self.network.run_head, crops, features)
        outputs = [self._compute_loss(episode, targets) for episode in episodes]
        losses, metrics = zip(*outputs, strict=True)
        means = {name: torch.stack([x[name] for x in metrics]).mean() for name in metrics[0]}
        return torch.stack(losses).sum(), means

    def compute_validation_metrics(self) -> Metrics:
        if not self.validation:
            return {}
        predictor = create_predictor(self.extractor, self.network)
        scores = predictor.compute_outputs(list_image_files(self.validation)).scores.numpy()
        targets = self.validation.to_tag_matrix(self.classes)
        mean_ap = compute_mean_ap(scores, targets)
        return {} if mean_ap is None else {self.monitor: mean_ap}

    def get_learning_rates(self) -> dict[nn.Parameter, float]:
        backbones, policy_rate = self.extractor.backbones, self.settings.policy.learning_rate
        rates = dict.fromkeys(backbones.parameters(), self.settings.backbone.learning_rate)
        for head in self.network.heads if self.settings.attention.steps else ():
            rates |= dict.fromkeys(head.get_submodule("policy").parameters(), policy_rate)
        return rates

    def _sample_crop(self, head_index: int) -> FeatureCrop:
        x, y, flip = torch.rand(3).tolist()
        return create_crop(self.settings.views, head_index, flip < 0.5, (x, y))

    def _compute_loss(
        self, episode: Episode | Evidence, targets: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        policy, attention = self.settings.policy, self.settings.attention
        criterion = _LOSSES[attention.output]
        if isinstance(episode, Evidence):
            loss = criterion(episode.pool_globally(), targets)
            return loss, {"loss": loss}
        tag_loss = criterion(episode.logits, targets)
        rewards = _REWARDS[policy.reward](episode.running_logits.detach(), targets)
        returns, entropy = returns_to_go(rewards, policy.discount), episode.entropies.mean(0)
        policy_loss = reinforce_loss(
            episode.log_probabilities, returns, episode.baselines, policy.normalise
        )
        loss = tag_loss + policy_loss - policy.entropy_bonus * entropy.sum()
        if episode.evidence is not None:
            evidence_loss = criterion(episode.evidence.pool_globally(), targets)
            loss = loss + attention.evidence_loss_weight * evidence_loss
        return loss, {"loss": tag_loss, "reward": rewards.sum(1).mean(), "entropy": entropy.mean()}

    @torch.no_grad()
    def _fit_statistics(self) -> None:
        files = sample_files(self.files, _NORMALIZATION_IMAGE_COUNT, self.settings.training.seed)
        images = self.extractor.load_images(files)
        frequencies = compute_class_frequencies(self.targets)
        for size, head in zip(self.extractor.resize_rules, self.network.heads, strict=True):
            feature_map, embedding, _ = self.extractor(images, View(size))
            head.fit_statistics(feature_map, embedding, frequencies)  # type: ignore[operator]
