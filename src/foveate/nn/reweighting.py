"""The attention policy of RAP (Hong et al., 2021), which reweights the feature map:

    weights_t   ~ Normal(0.5 + sigmoid(mlp(image_encoder(image), embedding_{t-1})), std²)
    embedding_t = back(weights_t * front(image))

Unlike in the authors' code, the action is detached, `std` is 0.1 rather than 0.01, and the MLP
takes the whole embedding, has LayerNorm and initially outputs patch weights of one.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from foveate.nn.attention_policy import AttentionPolicy, Rollout
from foveate.nn.halves import Halves, Images
from foveate.nn.layers import create_conv_block, create_zero_linear

_IMAGE_FEATURE_WIDTH, _HIDDEN_WIDTH = 8, 256


class _PolicyState(NamedTuple):
    images: Tensor
    features: Tensor


class Reweighting(AttentionPolicy):
    """Predicts a weight from 0.5 to 1.5 for each patch, from the image and the last embedding.

    Each step reweights the original features, so the maps do not accumulate.

    Args:
        width: The embedding size D.
        grid: The height and width of the feature map.
        std: The standard deviation of each patch's exploration noise.
    """

    differentiable = True

    def __init__(self, width: int, grid: tuple[int, int], std: float = 0.1) -> None:
        super().__init__()
        self.grid, self.std = grid, std
        self.image_encoder = nn.Sequential(
            create_conv_block(3, _IMAGE_FEATURE_WIDTH, stride=2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.mlp = nn.Sequential(
            nn.Linear(_IMAGE_FEATURE_WIDTH + width, _HIDDEN_WIDTH),
            nn.LayerNorm(_HIDDEN_WIDTH),
            nn.ReLU(),
            create_zero_linear(_HIDDEN_WIDTH, grid[0] * grid[1]),
            nn.Unflatten(1, grid),
        )

    def precompute_state(self, backbone: Halves, images: Images) -> _PolicyState:
        batch = images if isinstance(images, Tensor) else torch.stack(list(images))
        features = backbone.front(batch)
        return _PolicyState(batch.to(features.device).float(), features)

    def rollout(self, backbone: Halves, state: _PolicyState, steps: int, explore: bool) -> Rollout:
        images, features = state
        # The policy's input is detached, so only the last embedding needs a backbone gradient.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not (steps or explore)):
            embeddings = [backbone.back(features)]
        maps = images.new_zeros(len(images), steps, *self.grid)
        log_probabilities = images.new_zeros(len(images), steps)
        image_features = self.image_encoder(images) if steps else images
        for step in range(steps):
            inputs = torch.cat([image_features, embeddings[-1].detach()], dim=1)
            means = 0.5 + self.mlp(inputs).float().sigmoid()
            distribution = Normal(means, torch.full_like(means, self.std), validate_args=False)
            # `sample` detaches the action. With `rsample`, the gradient of `log_prob` is zero.
            weights = distribution.sample() if explore else distribution.mean
            maps[:, step] = weights
            log_probabilities[:, step] = distribution.log_prob(weights).sum((1, 2))
            needs_gradient = step + 1 == steps and not explore
            with torch.set_grad_enabled(torch.is_grad_enabled() and needs_gradient):
                embeddings.append(backbone.back(features, weights))
        windows = images.new_tensor([0, 0, 1, 1]).expand(len(images), steps, 4)
        return Rollout(torch.stack(embeddings, dim=1), maps, windows, log_probabilities)
