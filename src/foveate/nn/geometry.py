"""The geometric weights of Relation Networks for Object Detection (Hu et al., 2018).

For a query box i and a key box j, with E the sinusoidal embedding:

    g_ij = (log(|x_i - x_j| / w_i), log(|y_i - y_j| / h_i), log(w_i / w_j), log(h_i / h_j))
    G_ij = ReLU(W_G E(g_ij))

As in the authors' code and unlike in the paper, offsets are relative to the query's size and are
clamped at 1e-3, and angles are scaled by 100. Unlike in that code, w = x2 - x1, without the +1.

The [N, M, 64] embedding is never materialized. The two size terms are sinusoids of a difference,
which factorize into a product of [N, 32] and [32, M]. Only the two offset terms are computed for
each pair.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.ops.boxes import get_centers_and_sizes

_MIN_OFFSET = 1e-3


def compute_frequencies(frequency_count: int, scale: float = 1.0) -> Tensor:
    return scale / 1000 ** (torch.arange(frequency_count) / frequency_count)


def embed_sinusoidal(values: Tensor, frequencies: Tensor) -> Tensor:
    """Return the sines and then the cosines of each of `values` [..., V], as [..., V * 2 * F]."""
    angles = values.unsqueeze(-1) * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class PairwiseGeometry(nn.Module):
    """Computes W_G E(g_ij) for each head, before the ReLU.

    Args:
        embedding_size: The size of E, a multiple of 8. E has F = embedding_size / 8 frequencies.
        scale: The highest frequency.
        use_log1p: Encode an offset as log(1 + offset), as Relation-DETR (Hou et al., 2024) does.
    """

    frequencies: Tensor

    def __init__(
        self, heads: int, embedding_size: int = 64, scale: float = 100.0, use_log1p: bool = False
    ) -> None:
        super().__init__()
        self.use_log1p = use_log1p
        if embedding_size % 8:
            raise ValueError(f"geometry_width={embedding_size} must be a multiple of 8")
        self.linear = nn.Linear(embedding_size, heads)
        frequencies = compute_frequencies(embedding_size // 8, scale)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, query_boxes: Tensor, key_boxes: Tensor) -> Tensor:
        """Return the weights [B, heads, N, M] between boxes [B, N, 4] and [B, M, 4]."""
        query_centers, query_sizes = get_centers_and_sizes(query_boxes)
        query_centers, query_sizes = query_centers.mT.unsqueeze(-1), query_sizes.mT.unsqueeze(-1)
        key_centers, key_sizes = get_centers_and_sizes(key_boxes)
        # Both weights are [heads, 4 terms, F].
        sin_weights, cos_weights = self.linear.weight.float().unflatten(1, (4, 2, -1)).unbind(2)
        size_terms = self._compute_size_terms(
            sin_weights[:, 2:], cos_weights[:, 2:], query_sizes.log(), key_sizes.log()
        )

        offsets = query_centers - key_centers.mT.contiguous().unsqueeze(2)  # [B, 2, N, M]
        offsets = (offsets.abs() / query_sizes).flatten(2)
        log_offsets = offsets.log1p() if self.use_log1p else offsets.clamp(min=_MIN_OFFSET).log()
        angles = (log_offsets.unsqueeze(2) * self.frequencies.float().unsqueeze(-1)).flatten(1, 2)
        sin_weights, cos_weights = (
            x[:, :2].flatten(1).expand(len(angles), -1, -1) for x in (sin_weights, cos_weights)
        )
        geometric_weights = size_terms.flatten(2).baddbmm_(sin_weights, angles.sin())
        return geometric_weights.baddbmm_(cos_weights, angles.cos()).view_as(size_terms)

    def _compute_size_terms(
        self,
        sin_weights: Tensor,
        cos_weights: Tensor,
        query_log_sizes: Tensor,
        key_log_sizes: Tensor,
    ) -> Tensor:
        """Return bias + s sin(a - b) + c cos(a - b), as a linear function of sin b and cos b."""
        frequencies = self.frequencies.float()
        angles = (query_log_sizes.transpose(1, 2) * frequencies).unsqueeze(1)  # [B, 1, N, 2, F]
        s, c = sin_weights.unsqueeze(1), cos_weights.unsqueeze(1)
        sin, cos = angles.sin(), angles.cos()
        coefficients = torch.cat([c * sin - s * cos, s * sin + c * cos], dim=-1).flatten(-2)
        bias = self.linear.bias.float()[:, None, None].expand(*coefficients.shape[:3], 1)
        key_terms = functional.pad(embed_sinusoidal(key_log_sizes, frequencies), (0, 1), value=1.0)
        terms = torch.cat([coefficients, bias], dim=-1).flatten(1, 2) @ key_terms.mT
        return terms.view(*coefficients.shape[:3], -1)
