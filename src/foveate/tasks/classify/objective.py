"""The classifier's losses: through the attention, and on fixed embeddings."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.data.parallel import map_in_threads
from foveate.engine.training_loop import Objective
from foveate.models.classifier import ClassifierNetwork
from foveate.nn import Glance, Learner, Lesson, SecondLook
from foveate.nn.halves import Images
from foveate.nn.linear_metric import LinearMetric, compute_mean_directions
from foveate.nn.second_look import select_rows
from foveate.tables import Metrics
from foveate.tasks.classify.episodes import (
    QUERY_COUNT,
    EpisodeIndices,
    EpisodeSampler,
    iterate_logits,
)
from foveate.tasks.classify.examples import Example, encode_labels
from foveate.tasks.classify.extractor import ClassifierExtractor
from foveate.tasks.classify.settings import ClassifySettings


class EmbeddedExamples(NamedTuple):
    examples: list[Example]
    embeddings: Tensor


class _GlanceTensors(NamedTuple):
    """A `Glance`, with the embeddings [B, K, D] of all its windows."""

    embeddings: Tensor
    saliency: Tensor
    windows: Tensor
    window_embeddings: Tensor


class ExampleSource:
    """The attention's inputs for `examples`.

    With cacheable features, every window is embedded at the start, for as many examples as the
    `deadline` allows. Otherwise the images are decoded for each batch.
    """

    def __init__(
        self, extractor: ClassifierExtractor, examples: list[Example], deadline: float = math.inf
    ) -> None:
        from torchvision.transforms import v2

        self.extractor, self.examples = extractor, examples
        self.glance_tensors: list[Tensor] = []
        self.read_example, settings = extractor.create_reader(), extractor.settings.augmentation
        crop = v2.RandomResizedCrop(extractor.size, (settings.least_area, 1.0))
        flip = v2.RandomHorizontalFlip(0.5 * settings.mirror)
        self.augment_image = v2.Compose([crop, v2.ColorJitter(*[settings.jitter] * 3), flip])
        if extractor.is_frozen:
            predictor = extractor.create_predictor(_embed_all_windows)
            tensors = predictor.compute_outputs(examples, "Embedding windows", deadline)
            self.glance_tensors = [tensor.to(extractor.network.device) for tensor in tensors]
            self.examples = examples[: len(tensors.embeddings)]

    def load_batch(self, indices: Tensor, augment: bool = False) -> Images | Glance:
        if self.glance_tensors:
            embeddings, saliency, windows, window_choices = (
                tensor[indices] for tensor in self.glance_tensors
            )
            return Glance(embeddings, saliency, windows, partial(select_rows, window_choices))
        images = map_in_threads(self.read_example, [self.examples[i] for i in indices.tolist()])
        if augment:  # On this thread, whose random state is seeded.
            images = map(self.augment_image, images)
        arrays = map(self.extractor.resize_rule.resize_image, images)
        return [torch.from_numpy(array).permute(2, 0, 1) for array in arrays]

    @torch.no_grad()
    def compute_embeddings(self) -> Tensor:
        if not self.glance_tensors:
            return self.extractor.embed_examples(self.examples)
        return self.extractor.network.attention(self.load_batch(torch.arange(len(self.examples))))


class _MetricLearner(Learner):
    """The network's metric and learner. In plain training, `class_means` replace the support."""

    def __init__(self, network: ClassifierNetwork) -> None:
        super().__init__()
        self.metric, self.learner = network.metric, network.learner
        self.class_means: Tensor | None = None

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        if self.class_means is None:
            return self.learner(self.metric(support), labels, self.metric(queries))
        return self.learner.score_prototypes(self.metric(self.class_means), self.metric(queries))


class ClassifyObjective(Objective):
    """Samples episodes or batches, and validates by the mean probability of the true class."""

    monitor = "validation_probability"

    def __init__(
        self,
        extractor: ClassifierExtractor,
        classes: Sequence[str],
        episodic: bool,
        training: Sequence[Example],
        validation: Sequence[Example],
    ) -> None:
        super().__init__(extractor.settings, [x.digest for x in (*training, *validation)])
        self.settings: ClassifySettings = extractor.settings
        self.extractor, self.learner = extractor, _MetricLearner(extractor.network)
        self.episodic, self.training_settings = episodic, self.settings.training
        self.labels = encode_labels(training, classes)
        self.validation_labels = encode_labels(validation, classes)
        episodes = self.settings.episodes
        self.create_sampler = partial(EpisodeSampler, way=episodes.way, shot=episodes.shot)
        self.sampler = self.create_sampler(self.labels, query_count=episodes.queries)
        self.example_count = episodes.per_epoch * episodes.per_step if episodic else len(training)
        if episodic:
            overrides = {"batch_size": episodes.per_step, "min_epoch_steps": 1}
            self.training_settings = self.training_settings.with_overrides(overrides)

    def sample_episodes(self, indices: list[int]) -> list[EpisodeIndices]:
        if self.episodic:
            return [self.sampler.sample_episode() for _ in indices]
        return [EpisodeIndices(torch.tensor(indices), self.labels[indices])]

    def initialize_metric(self, embeddings: Tensor) -> None:
        """Reset the metric, and whiten it by the training examples' `embeddings`."""
        metric, labels = self.learner.metric, self.labels.to(embeddings.device)
        assert isinstance(metric, LinearMetric)
        nn.init.zeros_(metric.correction)
        metric.fit_whitening(embeddings, labels)
        if not self.episodic:
            self.learner.class_means = compute_mean_directions(embeddings, labels)

    def evaluate_embeddings(self, embeddings: Tensor) -> Metrics:
        """Return the metrics of the validation examples, given their `embeddings`."""
        labels, count = self.validation_labels, self.settings.episodes.validation_count
        episodes = [EpisodeIndices(torch.arange(len(labels)), labels)]
        if self.episodic:
            sampler = self.create_sampler(labels, query_count=QUERY_COUNT)
            episodes = sampler.sample_episodes(count, self.settings.training.seed)
        pairs = iterate_logits(self.learner, embeddings, episodes)
        logits, targets = map(torch.cat, zip(*pairs, strict=True))
        name = self.settings.teacher.get_metric_name("accuracy")
        return {
            self.monitor: select_rows(logits.softmax(1), targets).mean().item(),
            f"validation_{name}": (logits.argmax(1) == targets).float().mean().item(),
        }


class AttentionObjective(ClassifyObjective):
    """Trains the attention. `sources` are the training, reward and validation examples.

    The task loss uses the training examples, and the policy loss the reward examples.
    """

    def __init__(
        self, classes: Sequence[str], episodic: bool, sources: Sequence[ExampleSource]
    ) -> None:
        training, reward, validation = sources
        extractor, attention = training.extractor, training.extractor.network.attention
        super().__init__(extractor, classes, episodic, training.examples, validation.examples)
        self.training_source, self.validation_source = training, validation
        self.reward_source = training if self.settings.policy.reward_from == "training" else reward
        # A frozen backbone is not a submodule, so that it stays out of the checkpoints.
        self.trained = attention if self.settings.backbone.tune else attention.policy
        self.reward_labels = encode_labels(self.reward_source.examples, classes)
        query_count = self.settings.episodes.held_out_queries
        self.reward_sampler = self.create_sampler(self.reward_labels, query_count=query_count)

    def forward(self, indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        attention, policy, losses = self.extractor.network.attention, self.settings.policy, []
        is_reinforce = policy.estimator == "reinforce"
        compute_loss = attention.loss if is_reinforce else attention.backpropagated_loss
        for episode in self.sample_episodes(indices):
            training = self._load_lesson(self.training_source, episode, self.settings.backbone.tune)
            if attention.steps:
                reward = self._load_lesson(self.reward_source, self._sample_reward(len(indices)))
                losses.append(compute_loss(self.learner, training, reward, weight=policy.weight))
            else:
                losses.append(attention.compute_task_loss(self.learner, training))
        loss = torch.stack(losses).mean()
        return loss, {"loss": loss}

    def compute_validation_metrics(self) -> Metrics:
        return self.evaluate_embeddings(self.validation_source.compute_embeddings())

    def get_learning_rates(self) -> dict[nn.Parameter, float]:
        attention, settings = self.extractor.network.attention, self.settings
        rates = dict.fromkeys(attention.backbone.parameters(), settings.backbone.learning_rate)
        rates |= dict.fromkeys(attention.policy.parameters(), settings.policy.learning_rate)
        if not settings.backbone.tune:  # Validation then measures the attention alone.
            rates |= dict.fromkeys(self.learner.parameters(), 0.0)
        if isinstance(attention.policy, SecondLook):
            rates[attention.policy.glance_share] = settings.policy.glance_learning_rate
        return rates

    def _sample_reward(self, batch_size: int) -> EpisodeIndices:
        if self.episodic:
            return self.reward_sampler.sample_episode()
        indices = torch.randperm(len(self.reward_labels))[:batch_size]
        return EpisodeIndices(indices, self.reward_labels[indices])

    def _load_lesson(
        self, source: ExampleSource, episode: EpisodeIndices, augment: bool = False
    ) -> Lesson:
        labels = episode.labels.to(self.extractor.network.device)
        return Lesson(source.load_batch(episode.indices, augment), labels, episode.support_count)


class MetricObjective(ClassifyObjective):
    """Trains the metric on fixed embeddings with the task loss, starting from a whitening."""

    def __init__(
        self,
        extractor: ClassifierExtractor,
        classes: Sequence[str],
        episodic: bool,
        training: EmbeddedExamples,
        validation: EmbeddedExamples,
    ) -> None:
        super().__init__(extractor, classes, episodic, training.examples, validation.examples)
        self.embeddings, self.validation = training.embeddings, validation
        self.initialize_metric(training.embeddings)

    def forward(self, indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        pairs = iterate_logits(self.learner, self.embeddings, self.sample_episodes(indices))
        loss = torch.stack([functional.cross_entropy(*pair) for pair in pairs]).mean()
        return loss, {"loss": loss}

    def compute_validation_metrics(self) -> Metrics:
        examples, embeddings = self.validation
        return self.evaluate_embeddings(embeddings) if examples else {}


def _embed_all_windows(glance: Glance) -> _GlanceTensors:
    batch_size, window_count, _ = glance.windows.shape
    window_choices = torch.arange(window_count, device=glance.windows.device).expand(batch_size, -1)
    embeddings = torch.stack([*map(glance.embed_window_indices, window_choices.T)], dim=1)
    return _GlanceTensors(glance.embeddings, glance.saliency, glance.windows, embeddings)
