"""The ONNX graph of a timm `VisionTransformer`, built from the export of a single block.

Exporting all blocks takes several times longer than the first prediction should. For the presets'
backbones, even the graph of one block is bundled.
"""

from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.models.onnx_graph import bind_weights, copy_nodes, get_weights
from foveate.models.quantization import fuse_int8_rescaling, quantize_graph
from foveate.models.runtime import OnnxModule
from foveate.models.tracing import InputSpec


class TransformerGraph(OnnxModule):
    """The first block of `network`, with the layers before it and the final norm."""

    def __init__(self, network: Any, normalize: nn.Module) -> None:
        inputs = [
            InputSpec(torch.zeros(1, 3, 50, 70, dtype=torch.uint8), {2: "height", 3: "width"}),
            InputSpec(torch.zeros(1, network.num_prefix_tokens, network.embed_dim)),
            InputSpec(torch.zeros(1, 3, 4, network.embed_dim), {1: "rows", 2: "columns"}),
        ]
        head_counts = [x.num_heads for x in network.blocks[0].modules() if hasattr(x, "num_heads")]
        cache_key = [network.num_prefix_tokens, head_counts]
        super().__init__(_FirstBlock(network, normalize), inputs, cache_key)
        self.network = network

    def serialize_all_blocks(self, int8: bool) -> bytes:
        """Return a model of the final tokens, and the first token's attention in the last block."""
        model = onnx.load_from_string(self.load_graph())
        nodes = model.graph.node
        block_input, block_output, output = (value.name for value in model.graph.output)
        start, end = (
            next(index for index, node in enumerate(nodes, 1) if name in node.output)
            for name in (block_input, block_output)
        )
        block_nodes, norm_nodes, tokens = nodes[start:end], nodes[end:], block_output
        del nodes[end:]
        weights = get_weights(self.module) | get_weights(self.network)
        for index, block in enumerate(self.network.blocks[1:], 1):
            names = {f"blocks.0.{name}": f"blocks.{index}.{name}" for name in get_weights(block)}
            nodes.extend(copy_nodes(block_nodes, names | {block_input: tokens}, f"{index}/"))
            tokens = f"{index}/{block_output}"
        nodes.extend(copy_nodes(norm_nodes, {block_output: tokens, output: "tokens"}, ""))
        attention = [node.output[0] for node in nodes if node.op_type == "Softmax"][-1]
        weights["first_index"] = torch.tensor(0)
        nodes.append(onnx.helper.make_node("Gather", [attention, "first_index"], ["row"], axis=2))
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("tokens", "row"))
        if int8:
            return fuse_int8_rescaling(quantize_graph(model, weights)).SerializeToString()
        return bind_weights(model, weights).SerializeToString()


def embed_patches(network: Any, images: Tensor, prefix: Tensor, positions: Tensor) -> Tensor:
    """Return the input of the first block, for normalized `images` and resampled `positions`."""
    patches = network.patch_embed.norm(network.patch_embed.proj(images).permute(0, 2, 3, 1))
    tokens = prefix.expand(images.shape[0], -1, -1), (patches + positions).flatten(1, 2)
    return network.norm_pre(torch.cat(tokens, 1))


class _FirstBlock(nn.Module):
    """Returns the input of the first block, its output, and that output after the final norm."""

    def __init__(self, network: Any, normalize: nn.Module) -> None:
        super().__init__()
        self.normalize, self.patch_embed = normalize, network.patch_embed
        self.norm_pre, self.blocks, self.norm = network.norm_pre, network.blocks[:1], network.norm

    def forward(self, image: Tensor, prefix: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        size = [positions.shape[1 + axis] * self.patch_embed.patch_size[axis] for axis in (0, 1)]
        image = functional.interpolate(image, size, mode="bicubic", antialias=True)
        tokens = embed_patches(self, self.normalize(image), prefix, positions)
        output = self.blocks(tokens)
        return tokens, output, self.norm(output.clone())  # The norm may be an identity.
