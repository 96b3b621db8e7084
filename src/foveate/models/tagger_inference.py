"""Running a tagger's network together with the tags that were enrolled after its training.

The enrolled tags only read the features that the network has requested, so they cannot change its
scores or its windows.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.models.backbone import BackboneOutput
from foveate.models.glimpse import GlimpseNetwork, GlimpseOutput, WindowEncoder, get_taken_mask
from foveate.models.tagger import (
    TaggerHead,
    TaggerNetwork,
    TaggerOutput,
    summarize_glimpses,
    to_float64,
)
from foveate.nn import Evidence
from foveate.nn.few_shot_tag import FewShotTag
from foveate.nn.patch_clusters import ImageClusters, cluster_patches

type TaggerInputs = Sequence[BackboneOutput] | WindowEncoder
"""The features of each crop's view for a `TaggerNetwork`, or the encoder for a `GlimpseNetwork`."""

_ABSENT_LOGIT = -1e4


class TaggerInference(nn.Module):
    """A network with its enrolled tags. Prediction, evaluation and export all run it.

    Args:
        class_indices: The classes to return, as indices into the network's classes followed by
            `tags`. None returns the network's output as it is.
    """

    def __init__(
        self,
        network: TaggerNetwork | GlimpseNetwork,
        tags: Sequence[FewShotTag] = (),
        class_indices: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.tags, self.class_indices = network, nn.ModuleList(tags), class_indices

    def forward(self, inputs: TaggerInputs) -> TaggerOutput:
        if callable(inputs):
            glimpses = self.network(inputs)
            outputs = [summarize_glimpses(self._glimpse_network, glimpses)]
            outputs += [self._classify_glimpses(glimpses)] if self.tags else []
        else:
            outputs = [self.network(inputs)]
            outputs += [self._classify_single_pass(inputs[0])] if self.tags else []
        if self.class_indices is None:
            return outputs[0]
        indices = torch.tensor(self.class_indices, device=outputs[0].scores.device)
        axes = {"scores": 1, "boxes": 1, "points": 1, "scores_by_budget": 2}
        fields = {
            name: torch.cat([getattr(x, name) for x in outputs], axis).index_select(axis, indices)
            for name, axis in axes.items()
        }
        return outputs[0]._replace(**fields)

    def compute_clusters(self, inputs: TaggerInputs) -> ImageClusters:
        """Return the clusters of all the patches that an enrolled tag is scored on, in float16."""
        if callable(inputs):
            output = self.network(inputs)
            features, is_taken = output.glance, get_taken_mask(output.windows)
            rows = zip(
                features.feature_map, output.trajectory.patch_features, is_taken, strict=True
            )
            patches = [torch.cat([x.flatten(0, 1), y[mask].flatten(0, 1)]) for x, y, mask in rows]
        else:
            features = inputs[0]
            patches = list(features.feature_map.flatten(1, 2))
        clusters = [cluster_patches(self._normalize_patches(x)) for x in patches]
        centroids, fractions = map(torch.stack, zip(*clusters, strict=True))
        embeddings = self._normalize_embeddings(features.embedding)
        return ImageClusters(centroids, fractions, embeddings).to_dtype(torch.float16)

    @property
    def _glimpse_network(self) -> GlimpseNetwork:
        assert isinstance(self.network, GlimpseNetwork)
        return self.network

    def _classify_single_pass(self, features: BackboneOutput) -> TaggerOutput:
        evidence = self._compute_evidence(features)
        scores, (boxes, points) = to_float64(evidence.max_logits).sigmoid(), evidence.locate()
        return TaggerOutput(scores, boxes, points, points[:, :0], boxes[:, :0], scores[:, None])

    def _classify_glimpses(self, output: GlimpseOutput) -> TaggerOutput:
        """Score each tag by its highest patch logit in the glance and the windows so far."""
        evidence, patches = self._compute_evidence(output.glance), output.trajectory.patch_features
        patch_logits = self._classify_patches(patches.flatten(1, 2), output.glance.embedding)
        patch_logits = patch_logits.reshape(*patches.shape[:3], len(self.tags))  # [B, T, M, C]
        is_taken = get_taken_mask(output.windows)[..., None]
        window_logits = patch_logits.amax(2).masked_fill(~is_taken, _ABSENT_LOGIT)
        logits = [evidence.max_logits]
        for step in range(window_logits.shape[1]):
            logits.append(logits[-1].maximum(window_logits[:, step]))
        trajectory = output.trajectory._replace(
            logits=torch.stack(logits, 1), window_logits=window_logits, patch_logits=patch_logits
        )
        output = output._replace(evidence=evidence, trajectory=trajectory)
        return summarize_glimpses(self._glimpse_network, output)

    def _compute_evidence(self, features: BackboneOutput) -> Evidence:
        _, height, width, _ = features.feature_map.shape
        logits = self._classify_patches(features.feature_map.flatten(1, 2), features.embedding)
        return Evidence(torch.zeros_like(logits[:, 0]), logits, height, width)

    def _classify_patches(self, patches: Tensor, embeddings: Tensor) -> Tensor:
        """Return logits [B, N, C]. One product for all tags would round differently for each C."""
        inputs = self._normalize_patches(patches), self._normalize_embeddings(embeddings)
        return torch.stack([tag(*inputs) for tag in self.tags], dim=-1)

    def _normalize_patches(self, patches: Tensor) -> Tensor:
        return functional.normalize(self._get_head().patch_standardizer(patches), dim=-1)

    def _normalize_embeddings(self, embeddings: Tensor) -> Tensor:
        return functional.normalize(self._get_head().global_standardizer(embeddings), dim=-1)

    def _get_head(self) -> TaggerHead:
        """Return the head of the first view, which has the statistics of the training images."""
        network = self.network
        head = network.glance_head if isinstance(network, GlimpseNetwork) else network.heads[0]
        return cast("TaggerHead", head)
