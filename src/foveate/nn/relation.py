"""The object relation module of Relation Networks for Object Detection (Hu et al., 2018).

For each head, with G the geometric weight of `foveate.nn.geometry`:

    w_ij  = softmax_j(W_Q f_i . W_K f_j / sqrt(key_width) + log max(G_ij, 1e-6))
    out_i = f_i + concat_heads(sum_j w_ij W_V f_j)

The clamp at 1e-6 is from the authors' code. `pair_features` is not in the paper.
"""

import math
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from foveate.nn.geometry import PairwiseGeometry, compute_frequencies, embed_sinusoidal
from foveate.nn.layers import OneDnnLinear
from foveate.ops.boxes import get_centers_and_sizes
from foveate.ops.loops import is_symbolic

Geometry = Literal["pairwise", "additive", "unary", "none"]

_MIN_GEOMETRIC_WEIGHT = 1e-6
_MAX_PAIRS_WITHOUT_CHECKPOINTING = 2**20
_PAIRS_PER_CHUNK = {"cpu": 2**16}  # The embedding of a chunk then fits in the CPU cache.


class RelationModule(nn.Module):
    """Residual multi-head self-attention over objects, with a bias from their relative geometry.

    Args:
        width: The number of feature channels D, a multiple of `heads`.
        key_width: The size of each head's queries and keys. By default, width / heads.
        geometry: "pairwise" is the paper's bias, log G. "additive" is Relation-DETR's, G itself.
            "unary" adds an embedding of each box to its features before attention, and "none"
            ignores the boxes.
        geometry_width: The size of the sinusoidal embedding.
        geometry_scale: The highest frequency of the sinusoidal embedding.
        pair_features: The number of extra features that the caller passes for each pair. They are
            concatenated with the geometric embedding.
    """

    def __init__(
        self,
        width: int,
        heads: int = 16,
        key_width: int | None = None,
        geometry: Geometry = "pairwise",
        geometry_width: int = 64,
        geometry_scale: float = 100.0,
        pair_features: int = 0,
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"width={width} must be a multiple of heads={heads}")
        if geometry not in get_args(Geometry):
            raise ValueError(f"geometry={geometry!r} is unknown: use one of {get_args(Geometry)}")
        self.heads, self.is_additive = heads, geometry == "additive"
        total_key_width = heads * key_width if key_width else width
        self.query = OneDnnLinear(width, total_key_width)
        self.key = OneDnnLinear(width, total_key_width)
        self.value = OneDnnLinear(width, width)
        self.pairwise = self.unary = self.pair_projection = None
        if geometry in ("pairwise", "additive"):
            self.pairwise = PairwiseGeometry(
                heads, geometry_width, geometry_scale, self.is_additive
            )
        elif geometry == "unary":
            self.unary = nn.Linear(geometry_width, width)
        if pair_features:
            self.pair_projection = nn.Linear(pair_features, heads)
        self._init_weights()

    def forward(
        self,
        features: Tensor,
        boxes: Tensor,
        senders: Tensor | None = None,
        pairs: Tensor | None = None,
    ) -> Tensor:
        """Return the new features, in the shape of `features`.

        Args:
            features: The object features, [B, N, D]. For one image, every argument may omit B.
            boxes: The object boxes, [B, N, 4].
            senders: The key mask, [B, N]. False for objects that no query may attend to.
            pairs: The extra features of each pair, [B, N queries, pair_features, N keys].
        """
        if features.ndim == 2:
            return self(*_add_batch_dimension(features, boxes, senders, pairs))[0]
        if not features.numel():
            return features
        boxes, mask = self._sanitize_padding(boxes, senders)
        queries, keys, values = self._project_qkv(features, boxes, mask)

        def attend_chunk(rows: slice) -> Tensor:
            bias = self._compute_bias(rows, boxes, mask, pairs, keys.dtype)
            attended_values = functional.scaled_dot_product_attention(
                queries[:, :, rows], keys, values, bias
            )
            return attended_values.transpose(1, 2)

        # Without checkpointing, autograd saves the embedding of every pair.
        pair_count = boxes.shape[0] * boxes.shape[1] ** 2
        use_checkpointing = (
            torch.is_grad_enabled() and pair_count > _MAX_PAIRS_WITHOUT_CHECKPOINTING
        )
        attend_checkpointed = partial(checkpoint, attend_chunk, use_reentrant=False)
        attend_rows = attend_checkpointed if use_checkpointing else attend_chunk
        outputs = [attend_rows(rows) for rows in _split_queries(boxes, use_checkpointing)]
        return features + torch.cat(outputs, dim=1).flatten(2)

    def attention(
        self,
        features: Tensor,
        boxes: Tensor,
        senders: Tensor | None = None,
        pairs: Tensor | None = None,
    ) -> Tensor:
        """Return the attention weights of `forward`, [B, heads, N queries, N keys]."""
        if features.ndim == 2:
            return self.attention(*_add_batch_dimension(features, boxes, senders, pairs))[0]
        boxes, mask = self._sanitize_padding(boxes, senders)
        queries, keys, _ = self._project_qkv(features, boxes, mask)
        bias = self._compute_bias(slice(None), boxes, mask, pairs, keys.dtype)
        return _compute_attention_weights(queries, keys, bias).nan_to_num()

    def forward_with_attention(
        self, features: Tensor, boxes: Tensor, senders: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `forward`'s output, and its weights averaged over heads, [B, N, N].

        This is for inference on a batch in which every image has an unmasked key.
        """
        boxes, mask = self._sanitize_padding(boxes, senders)
        queries, keys, values = self._project_qkv(features, boxes, mask)
        outputs, mean_weights = [], []
        for rows in _split_queries(boxes, use_checkpointing=False):
            bias = self._compute_bias(rows, boxes, mask, None, keys.dtype)
            weights = _compute_attention_weights(queries[:, :, rows], keys, bias)
            outputs.append((weights @ values).transpose(1, 2))
            mean_weights.append(weights.mean(1))
        return features + torch.cat(outputs, dim=1).flatten(2), torch.cat(mean_weights, dim=1)

    def _sanitize_padding(self, boxes: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Replace NaN in padded `boxes` with 0, because a zero weight does not cancel NaN."""
        if mask is None:
            return boxes, None
        return boxes.nan_to_num(0, 0, 0) if self.pairwise or self.unary else boxes, mask.bool()

    def _project_qkv(self, features: Tensor, boxes: Tensor, mask: Tensor | None) -> list[Tensor]:
        """Return queries, keys and values, each [B, heads, N, -1]."""
        if self.unary:
            features = features + self.unary(self._embed_boxes(boxes).to(features.dtype))
        masked_features = features if mask is None else features.where(mask.unsqueeze(-1), 0)
        # The weights sum to one, so projecting values before attention is equivalent, and cheaper.
        projections = self.query(features), self.key(masked_features), self.value(masked_features)
        return [x.view(*x.shape[:2], self.heads, -1).transpose(1, 2) for x in projections]

    def _embed_boxes(self, boxes: Tensor) -> Tensor:
        assert self.unary
        centers, sizes = get_centers_and_sizes(boxes.float())
        frequencies = compute_frequencies(self.unary.in_features // 8).to(boxes.device)
        return embed_sinusoidal(torch.cat([centers, sizes], dim=-1), frequencies)

    def _compute_bias(
        self,
        rows: slice,
        boxes: Tensor,
        mask: Tensor | None,
        pairs: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor | None:
        """Return the bias of the queries at `rows`, -inf for masked keys: [B, heads, rows, N]."""
        bias_terms = []
        # Angles reach several hundred radians, which half precision cannot represent.
        with torch.autocast(boxes.device.type, enabled=False):
            if self.pairwise:
                bias_terms.append(self.pairwise(boxes[:, rows].float(), boxes.float()))
            if projection := self.pair_projection:
                if pairs is None:
                    raise ValueError(f"pair_features={projection.in_features} requires `pairs`")
                projected_pairs = projection.weight.float()[None, None] @ pairs[:, rows].float()
                bias_terms.append((projected_pairs + projection.bias.unsqueeze(-1)).transpose(1, 2))
        key_mask = None if mask is None else mask[:, None, None]
        if not bias_terms:
            return key_mask
        bias = sum(bias_terms[1:], bias_terms[0]).clamp_(min=_MIN_GEOMETRIC_WEIGHT)
        bias = bias if self.is_additive else bias.log_()
        return (bias if key_mask is None else bias.where(key_mask, -math.inf)).to(dtype)

    def _init_weights(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.01)
                nn.init.zeros_(layer.bias)


def _compute_attention_weights(queries: Tensor, keys: Tensor, bias: Tensor | None) -> Tensor:
    """Return the softmax attention weights. A boolean `bias` is a key mask."""
    logits = queries / math.sqrt(keys.shape[-1]) @ keys.mT
    if bias is not None:
        logits = logits.where(bias, -math.inf) if bias.dtype == torch.bool else logits + bias
    return logits.softmax(-1)


def _add_batch_dimension(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor[None] for tensor in tensors]


def _split_queries(boxes: Tensor, use_checkpointing: bool) -> list[slice]:
    """Return chunks of queries, so that memory is linear in N rather than quadratic."""
    if is_symbolic(boxes):
        return [slice(None)]  # An export would fix the number of chunks.
    batch_size, box_count = boxes.shape[:2]
    pairs_per_chunk = _PAIRS_PER_CHUNK.get(boxes.device.type, 2**22)
    if use_checkpointing:  # Many small checkpoints fragment the heap, and then save no memory.
        pairs_per_chunk = max(pairs_per_chunk, _MAX_PAIRS_WITHOUT_CHECKPOINTING)
    chunk_size = max(16, pairs_per_chunk // (batch_size * box_count))
    return [slice(start, start + chunk_size) for start in range(0, box_count, chunk_size)]
