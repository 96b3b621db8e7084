"""An unoptimized relation module that follows the paper's formulas."""

import torch


def compute_geometric_embedding(boxes, is_additive=False):
    """E, [N, N, 64], with receivers first. `is_additive` selects Relation-DETR's offsets."""
    x1, y1, x2, y2 = boxes.unbind(1)
    w, h, cx, cy = x2 - x1, y2 - y1, (x1 + x2) / 2, (y1 + y2) / 2
    offsets = (cx[:, None] - cx).abs() / w[:, None], (cy[:, None] - cy).abs() / h[:, None]
    terms = [
        *(x + 1 if is_additive else x.clamp(min=1e-3) for x in offsets),
        w[:, None] / w,
        h[:, None] / h,
    ]
    angles = 100 * torch.stack(terms, -1).log()[..., None] / 1000 ** (torch.arange(8) / 8)
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(2)


def apply_linear(layer, inputs):
    return torch.nn.functional.linear(inputs, layer.weight, layer.bias)


def compute_reference_relation(module, features, boxes, keys=slice(None)):
    """Return `module`'s expected output for one image, whose senders are the objects at `keys`."""
    heads, width = module.heads, features.shape[1]
    query = apply_linear(module.query, features).unflatten(1, (heads, -1))
    key = apply_linear(module.key, features[keys]).unflatten(1, (heads, -1))
    logits = torch.einsum("ihk,jhk->ihj", query, key) / query.shape[-1] ** 0.5
    if module.pairwise:
        embedding = compute_geometric_embedding(boxes, module.is_additive)
        geometric = module.pairwise.linear(embedding[:, keys]).relu().mT
        logits = logits + (geometric if module.is_additive else geometric.clamp(min=1e-6).log())
    mixed = logits.softmax(-1) @ features[keys]  # The raw features, [N, heads, width].
    per_head = module.value.weight.view(heads, width // heads, width)
    return features + torch.einsum("ihd,hvd->ihv", mixed, per_head).flatten(1) + module.value.bias


def create_random_boxes(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    corners = 300 * torch.rand(count, 2, generator=generator)
    return torch.cat([corners, corners + 20 + 150 * torch.rand(count, 2, generator=generator)], 1)
