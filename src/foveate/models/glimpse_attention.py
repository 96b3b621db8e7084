"""The glimpse loop as a classifier's attention: from the evidence for classes to an embedding."""

import torch
from torch import Tensor
from torch.nn import functional

from foveate.models.glimpse import GlimpseNetwork, GlimpseOutput, WindowEncoder
from foveate.models.split_backbone import SplitBackbone
from foveate.nn import AttentionPolicy, Halves, Rollout
from foveate.nn.halves import Images


class GlimpseAttention(AttentionPolicy):
    """Embeds an image as the mean of its patches, weighted by their evidence for probable classes.

    The embedding is in the backbone's space, so that classes can be enrolled and rejected as with
    any other policy. A step after an image's stop has a zero window, and repeats the embedding.
    """

    differentiable = False

    def __init__(self, network: GlimpseNetwork) -> None:
        super().__init__()
        self.network = network

    def precompute_state(self, backbone: Halves, images: Images | WindowEncoder) -> WindowEncoder:
        if callable(images):
            return images
        assert isinstance(backbone, SplitBackbone)
        pixels = [image.permute(1, 2, 0) for image in images]
        return self.network.layout.create_pixel_encoder(backbone.backbone, pixels)

    def rollout(self, backbone: Halves, state: WindowEncoder, steps: int, explore: bool) -> Rollout:
        """`explore` is ignored: `tasks.glimpses` trains the network."""
        output = self.network.with_max_count(steps)(state)
        maps = output.trajectory.maps.unflatten(2, output.glance.feature_map.shape[1:3])
        log_probabilities = torch.zeros_like(output.windows[..., 0])
        return Rollout(_pool_patches(output), maps, output.windows, log_probabilities)


def _pool_patches(output: GlimpseOutput) -> Tensor:
    """Return the embedding after the glance and after each step, [B, T + 1, D]."""
    trajectory, evidence = output.trajectory, output.evidence
    # The glance is view 0, and S = T + 1 is the number of both the views and the embeddings.
    view_logits = torch.cat([evidence.pool_globally()[:, None], trajectory.window_logits], dim=1)
    is_taken = functional.pad(trajectory.selections.sum(2), (1, 0), value=1)
    is_known = is_taken[:, None].expand(-1, is_taken.shape[1], -1).tril() > 0  # [B, S, S]
    view_weights = view_logits[:, None].where(is_known[..., None], -1e4).softmax(2)
    weights = view_weights * trajectory.logits.softmax(2)[:, :, None]  # [B, S, S, C]
    glance_weights = weights[:, :, 0] @ evidence.spatial_softmax.mT  # [B, S, N]
    embeddings = glance_weights @ output.glance.feature_map.flatten(1, 2)
    if not output.windows.shape[1]:
        return embeddings
    patch_weights = weights[:, :, 1:].transpose(1, 2) @ trajectory.patch_logits.softmax(2).mT
    return embeddings + (patch_weights @ trajectory.patch_features).sum(1)
