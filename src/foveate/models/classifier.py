"""The classifier's networks: from images to embeddings, class probabilities and familiarity."""

from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.models.glimpse import GlimpseLayout
from foveate.models.glimpse_attention import GlimpseAttention
from foveate.models.split_backbone import SplitBackbone
from foveate.nn import Glance, Learner, ReinforcedAttention
from foveate.nn.halves import Images
from foveate.nn.linear_metric import LinearMetric

_QUERY_BATCH_SIZE = 4096


class ClassifierOutput(NamedTuple):
    """The classifier's output for a batch.

    `scores` [B, C] are probabilities. `label` [B] is the top class, and `familiarity` [B] the
    similarity to that class. `windows` and `maps` are those of each step of the `Rollout`.
    """

    scores: Tensor
    label: Tensor
    familiarity: Tensor
    windows: Tensor
    maps: Tensor


class ClassifierNetwork(nn.Module):
    """`attention` embeds images, `metric` projects the embeddings, and `learner` gives logits.

    With a tuned backbone, which learns a metric itself, `metric` is the identity.
    """

    def __init__(
        self, attention: ReinforcedAttention, learner: Learner, embedding_dim: int
    ) -> None:
        super().__init__()
        self.attention, self.learner, self.embedding_dim = attention, learner, embedding_dim
        self.metric = nn.Identity() if self.is_backbone_trainable else LinearMetric(embedding_dim)

    @property
    def backbone(self) -> SplitBackbone:
        assert isinstance(self.attention.backbone, SplitBackbone)
        return self.attention.backbone

    @property
    def glimpse_layout(self) -> GlimpseLayout | None:
        policy = self.attention.policy
        if not isinstance(policy, GlimpseAttention):
            return None
        return replace(policy.network.layout, max_count=self.attention.steps)

    @property
    def is_backbone_trainable(self) -> bool:
        return self.backbone.backbone.is_trainable

    @property
    def device(self) -> torch.device:
        return self.backbone.backbone.device

    @property
    def trainable_modules(self) -> nn.ModuleDict:
        """The modules that a model directory stores."""
        modules = {"policy": self.attention.policy, "metric": self.metric, "learner": self.learner}
        return nn.ModuleDict(
            modules | ({"backbone": self.backbone} if self.is_backbone_trainable else {})
        )

    def with_steps(self, steps: int) -> Self:
        """Return a network that shares the weights, and takes `steps` steps of attention."""
        attention = ReinforcedAttention(self.backbone, self.attention.policy, steps)
        network = type(self)(attention, self.learner, self.embedding_dim)
        network.metric = self.metric
        return network.eval()

    def compute_logits(self, prototypes: Tensor, projections: Tensor) -> Tensor:
        """Return logits [N, C]. The rows are independent, even with a transductive learner."""
        batches = projections.split(1 if self.learner.transductive else _QUERY_BATCH_SIZE)
        return torch.cat([self.learner.score_prototypes(prototypes, batch) for batch in batches])


class FamiliarityHead(nn.Module):
    """Computes familiarity with the three tests of a `RejectionRule`, from that rule's tensors."""

    def __init__(
        self,
        prototypes: Tensor,
        metric_cosine_scales: Tensor,
        outliers: Tensor,
        outlier_thresholds: Tensor,
    ) -> None:
        super().__init__()
        self.prototypes, self.metric_cosine_scales = (
            nn.Buffer(prototypes),
            nn.Buffer(metric_cosine_scales),
        )
        self.outliers, self.outlier_thresholds = nn.Buffer(outliers), nn.Buffer(outlier_thresholds)

    def forward(self, embeddings: Tensor, labels: Tensor, metric_cosines: Tensor) -> Tensor:
        """Return the familiarity [N] of `embeddings` [N, D] with the classes `labels`, in 0..1."""
        embeddings, scales = functional.normalize(embeddings), self.metric_cosine_scales[labels]
        similarities = (embeddings * self.prototypes[labels]).sum(1)
        limits = self.outlier_thresholds[labels].maximum(similarities[:, None])
        is_outlier = (embeddings @ self.outliers.T - limits).amax(1) > 0
        familiarity = similarities.where(scales == 0, similarities.minimum(scales * metric_cosines))
        return familiarity.clamp(0, 1).masked_fill(is_outlier, 0)


class ClassifierInference(nn.Module):
    """A network with its enrolled classes. Prediction, evaluation and export all run it.

    Args:
        prototypes: The mean projection of each class, [C, D].
        familiarity_head: If None, the familiarity is the cosine similarity to the top class's
            prototype.
    """

    def __init__(
        self,
        network: ClassifierNetwork,
        prototypes: Tensor,
        logit_scale: float,
        familiarity_head: FamiliarityHead | None,
    ) -> None:
        super().__init__()
        self.network, self.prototypes = network, nn.Buffer(prototypes)
        self.logit_scale, self.familiarity_head = logit_scale, familiarity_head

    def forward(self, images: Images | Glance) -> ClassifierOutput:
        embeddings, maps, windows, _ = self.network.attention.rollout(images)
        return ClassifierOutput(*self.classify_embeddings(embeddings[:, -1]), windows, maps)

    def classify_embeddings(self, embeddings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `scores`, `label` and `familiarity` of a `ClassifierOutput`."""
        projections = self.network.metric(embeddings)
        logits = self.network.compute_logits(self.prototypes, projections)
        scores = (self.logit_scale * logits).softmax(1)
        labels = scores.argmax(1)
        familiarity = functional.cosine_similarity(projections, self.prototypes[labels]).clamp(0, 1)
        if self.familiarity_head:
            familiarity = self.familiarity_head(embeddings, labels, familiarity)
        return scores, labels, familiarity
