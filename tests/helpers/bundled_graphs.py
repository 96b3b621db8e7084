"""The architectures whose ONNX graphs the package includes. Run this file to regenerate them."""

import gzip

from foveate.engine.settings import DEFAULT_BACKBONE
from foveate.models.backbone import Backbone
from foveate.models.hub import PINNED_REVISIONS
from foveate.models.onnx_graph import export_graph
from foveate.models.runtime import GRAPH_DIRECTORY
from foveate.models.transformer_graph import TransformerGraph
from foveate.nn import DuplicateRemoval
from foveate.tasks.boxes.postprocessing import optimize_for_inference

PRESET_VITS = [name.removeprefix("timm/") for name in PINNED_REVISIONS if "/vit_" in name]
LIGHT_CNNS = ["mobilenetv3_large_100.ra_in1k", "resnet18.a1_in1k"]
# (layers, has appearance): dedupe's presets, the detector's network, and dedupe with appearance.
RESCORING_ARCHITECTURES = [(1, False), (2, False), (3, False), (1, True), (2, True)]


def create_transformer_graph(name):
    backbone = Backbone(name, pretrained=False, depth=2)
    return TransformerGraph(backbone.network, backbone.normalize)


def iterate_onnx_modules():
    yield from map(create_transformer_graph, PRESET_VITS)
    for name in LIGHT_CNNS:
        backbone = Backbone(name, pretrained=False, multi_layer=True)
        yield backbone.multi_layer_encoder.create_onnx_module()
    for stride in (16, 32):
        backbone = Backbone(
            DEFAULT_BACKBONE, pretrained=False, multi_layer=True, patch_stride=stride
        )
        yield backbone.multi_layer_encoder.create_onnx_module(int8=True)
    for layer_count, has_appearance in RESCORING_ARCHITECTURES:
        removal = DuplicateRemoval(2, 3 * has_appearance, layers=layer_count).eval()
        yield optimize_for_inference(removal).rescorer.network


if __name__ == "__main__":
    for path in GRAPH_DIRECTORY.glob("*.onnx.gz"):
        path.unlink()
    for onnx_module in iterate_onnx_modules():
        graph = export_graph(onnx_module.module, onnx_module.inputs).SerializeToString()
        onnx_module.bundled_path.write_bytes(gzip.compress(graph, mtime=0))
