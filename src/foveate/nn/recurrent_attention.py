"""Recurrent Attentional Reinforcement Learning for Multi-label Image Recognition (RARL; Chen,
Wang, Li and Lin, AAAI 2018). At step t, for each of the K regions around a location:

    location_t   ~ policy(h_{t-1})
    h_tk, c_tk   = LSTM(project(pool(feature_map, region_tk)), (h_{t-1}, c_{t-1}))
    logits       = max_{t,k} classifier(h_tk)

This implementation's choices: the next state is the mean over regions, pooling is the exact mean
of the interpolated map, channels are standardized, and the policy and baseline read a detached
state. The optional `EvidenceMap` is not in the paper. docs/rarl.md lists every difference.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from foveate.nn.evidence import Evidence, EvidenceMap
from foveate.nn.layers import Standardizer, create_zero_linear
from foveate.nn.policies import GaussianPolicy, Outlook
from foveate.ops.regions import compute_pooling_weights, compute_region_sizes, make_regions


@dataclass(frozen=True)
class Episode:
    """The outputs of T glimpses at each of B images.

    Attributes:
        locations: The center of each glimpse, [B, T, 2].
        regions: The boxes around each location, [B, T, K, 4].
        region_logits: The class logits of each region, [B, T, K, C].
        global_logits: The whole image's logits, [B, C]; zero without an `EvidenceMap`.
        log_probabilities: The log-probability of each location under the policy, [B, T].
        entropies: The policy's entropy at each step, [B, T].
        baselines: The predicted return of each step, [B, T].
    """

    locations: Tensor
    regions: Tensor
    region_logits: Tensor
    global_logits: Tensor
    log_probabilities: Tensor
    entropies: Tensor
    baselines: Tensor
    evidence: Evidence | None

    @property
    def logits(self) -> Tensor:
        """Class-wise max fusion over all steps and regions, [B, C]."""
        return self.global_logits + self.region_logits.amax((1, 2))

    @property
    def running_logits(self) -> Tensor:
        """The fused logits before the first step and after each step, [B, T + 1, C]."""
        initial_logits = self.global_logits[:, None]
        step_logits = initial_logits + self.region_logits.amax(2).cummax(1).values
        return torch.cat([initial_logits, step_logits], dim=1)

    def locate(self) -> tuple[Tensor, Tensor]:
        """Return each class's top-scoring region, [B, C, 4], and a point in it, [B, C, 2].

        Through the LSTM, a region's logits depend on earlier regions. So with an `EvidenceMap`,
        the region is chosen by its pooled patch logits, and then refined by `Evidence.locate`.
        """
        regions = self.regions.flatten(1, 2)
        if self.evidence is None:
            boxes = _select_top_regions(regions, self.region_logits.flatten(1, 2))
            return boxes, (boxes[..., :2] + boxes[..., 2:]) / 2
        boxes = _select_top_regions(regions, self.evidence.pool_regions(regions))
        return self.evidence.locate(boxes)


class RecurrentAttention(nn.Module):
    """Predicts class logits from a few glimpses at a feature map, each located by a policy.

    The defaults follow the paper, except for `width` and `bins`, which are smaller.

    Args:
        policy: Chooses the locations. By default the paper's `GaussianPolicy`.
        evidence: Adds global logits, and each region's pooled patch logits.
        scales: The square roots of the regions' areas, as fractions of the image size.
        ratios: The regions' aspect ratios, width / height.
        width: The hidden size of the LSTM.
        bins: A region is pooled to `bins` x `bins` features.
        recurrent: False removes the LSTM, so that a step's logits ignore earlier regions.
    """

    region_sizes: Tensor

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        policy: nn.Module | None = None,
        evidence: EvidenceMap | None = None,
        steps: int = 5,
        scales: tuple[float, ...] = (0.179, 0.357, 0.714),
        ratios: tuple[float, ...] = (0.5, 1.0, 2.0),
        width: int = 64,
        bins: int = 1,
        recurrent: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.classes, self.steps, self.bins = classes, steps, bins
        self.register_buffer("region_sizes", compute_region_sizes(scales, ratios), persistent=False)
        self.patch_standardizer = Standardizer(channels)
        self.global_standardizer = Standardizer(channels)
        self.evidence = evidence
        self.policy = GaussianPolicy(width) if policy is None else policy
        self.channel_dropout = nn.Dropout1d(dropout)
        self.region_projection = nn.Sequential(nn.Linear(bins**2 * channels, width), nn.ReLU())
        self.lstm = nn.LSTMCell(width, width) if recurrent else None
        self.classifier = nn.Sequential(
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Dropout(dropout),
            create_zero_linear(width, classes),
        )
        self.baseline = create_zero_linear(width, 1)

    @torch.no_grad()
    def fit_statistics(
        self, feature_map: Tensor, global_features: Tensor, class_frequencies: Tensor | None = None
    ) -> None:
        """Fit the standardizers to a batch, and the global bias to `class_frequencies`."""
        self.patch_standardizer.fit(feature_map)
        self.global_standardizer.fit(global_features)
        if self.evidence is not None and class_frequencies is not None:
            self.evidence.global_classifier.bias.copy_(class_frequencies.logit(eps=1e-4))

    def forward(
        self,
        feature_map: Tensor,
        global_features: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Episode:
        """Run an episode on `feature_map` [B, H, W, D].

        `global_features` [B, D] defaults to the spatial mean of `feature_map`.
        """
        batch_size, map_height, map_width, _ = feature_map.shape
        if global_features is None:
            global_features = feature_map.mean((1, 2))
        global_features = self.global_standardizer(global_features)
        feature_map = self.patch_standardizer(feature_map)
        evidence = None if self.evidence is None else self.evidence(feature_map, global_features)
        # On a coarse map, a region is enlarged so that it contains the center of a patch.
        min_size = self.region_sizes.new_tensor([1.02 / map_width, 1.02 / map_height])
        region_sizes = self.region_sizes.clamp(min=min_size)

        # Step 0 pools the whole image. It initializes the state and predicts no logits.
        full_image_box = region_sizes.new_tensor([0, 0, 1, 1]).expand(batch_size, 1, 4)
        _, lstm_state = self._encode_regions(feature_map, full_image_box, None)

        locations = region_sizes.new_zeros(batch_size, 0, 2)
        actions, step_logits, baselines = [], [], []
        for _ in range(self.steps):
            hidden_state = lstm_state[0].detach()
            observation = Outlook(hidden_state, global_features, locations, evidence, generator)
            action = self.policy(observation)
            locations = torch.cat([locations, action.location[:, None]], dim=1)
            boxes = make_regions(action.location, region_sizes)
            outputs, lstm_state = self._encode_regions(feature_map, boxes, lstm_state)
            pooled_logits = 0 if evidence is None else evidence.pool_regions(boxes)
            actions.append(action)
            step_logits.append(self.classifier(outputs) + pooled_logits)
            baselines.append(self.baseline(hidden_state))

        return Episode(
            locations=locations,
            regions=make_regions(locations, region_sizes),
            region_logits=torch.stack(step_logits, dim=1),
            global_logits=(
                feature_map.new_zeros(batch_size, self.classes)
                if evidence is None
                else evidence.whole
            ),
            log_probabilities=torch.stack([action.log_probability for action in actions], dim=1),
            entropies=torch.stack([action.entropy for action in actions], dim=1),
            baselines=torch.cat(baselines, dim=1),
            evidence=evidence,
        )

    def _encode_regions(
        self, feature_map: Tensor, boxes: Tensor, lstm_state: tuple[Tensor, ...] | None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return an output [B, K, width] for each of `boxes` [B, K, 4], and the next state."""
        batch_size, region_count, _ = boxes.shape
        _, map_height, map_width, _ = feature_map.shape
        weights = compute_pooling_weights(boxes, map_height, map_width, self.bins).flatten(1, 2)
        pooled_features = self.channel_dropout((weights @ feature_map.flatten(1, 2)).mT).mT
        inputs = self.region_projection(pooled_features.reshape(batch_size * region_count, -1))
        if self.lstm is None:
            region_states = [inputs]
        else:
            repeated_state = lstm_state and tuple(
                x.repeat_interleave(region_count, dim=0) for x in lstm_state
            )
            region_states = self.lstm(inputs, repeated_state)
        region_states = [x.unflatten(0, (batch_size, region_count)) for x in region_states]
        return region_states[0], tuple(x.mean(1) for x in region_states)


def _select_top_regions(regions: Tensor, logits: Tensor) -> Tensor:
    """Return the box in `regions` [B, T * K, 4] with each class's highest logit, [B, C, 4]."""
    return regions.gather(1, logits.argmax(1)[..., None].expand(-1, -1, 4))
