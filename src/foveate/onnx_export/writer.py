"""Writing the ONNX file, which is kept only if it passes the parity check."""

import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import onnx
import torch

from foveate.console import logger, track_progress
from foveate.errors import FoveateError, get_first_line
from foveate.files import check_replaceable, check_writable, replace_atomically
from foveate.models.backbone import Backbone
from foveate.models.onnx_graph import bind_weights, export_graph, get_weights
from foveate.models.precision import disable_bfloat16
from foveate.models.quantization import quantize_graph
from foveate.models.split_backbone import SplitBackbone
from foveate.onnx_export.loops import loop_over_slices
from foveate.onnx_export.multi_layer import insert_encoder
from foveate.onnx_export.onnx_file import OnnxFile
from foveate.onnx_export.parity import TOLERANCE
from foveate.onnx_export.wrapper import ExportWrapper


def validate_output_path(path: Path, overwrite: bool, input_paths: Sequence[Path] = ()) -> None:
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise FoveateError(path, "cannot hold an exported model", "Pass --out NAME.onnx")
    check_replaceable([path], overwrite, input_paths)
    check_writable(path, path.parent, "--out")


@torch.no_grad()
@disable_bfloat16()
def write_onnx(
    wrapper: ExportWrapper, metadata: Mapping[str, object], path: Path, image_paths: Sequence[Path]
) -> float:
    """Write the file, and return the largest error in the parity check."""
    test_inputs, max_error = wrapper.create_test_inputs(image_paths), 0.0
    with replace_atomically(path) as temporary_path:
        try:
            temporary_path.write_bytes(_build_model(wrapper, metadata).SerializeToString())
            file = OnnxFile(temporary_path)
            with track_progress("Comparing", len(test_inputs)) as advance:
                for name, test_input in test_inputs.items():
                    if not (error := wrapper.measure_error(file, test_input)) <= TOLERANCE:
                        cause = f"is not written: the error for {name} is {error:.2g}"
                        remedy = "Use the model from Python, or choose another --backbone"
                        raise FoveateError(path, cause, remedy)
                    max_error = max(max_error, error)
                    advance(1)
        except (FoveateError, OSError):
            raise
        except Exception as failure:  # The exporter's and the runtime's errors have no common base.
            cause = f"is not written: the model has no ONNX form ({get_first_line(failure)})"
            raise FoveateError(path, cause, "Choose another --backbone") from failure
    if wrapper.all_outputs_empty:
        logger.warning(
            "Nothing reached its threshold in the check. Pass your own images to --check-on."
        )
    logger.info(f"Wrote {path}. It is within {max_error:.1e} of the model; {TOLERANCE} is allowed.")
    return max_error


def _build_model(wrapper: ExportWrapper, metadata: Mapping[str, object]) -> onnx.ModelProto:
    modules = [x.backbone if isinstance(x, SplitBackbone) else x for x in wrapper.modules()]
    backbones = [module for module in modules if isinstance(module, Backbone)]
    # The graph of a `multi_layer` ViT is already quantized when it is inserted.
    if uses_int8 := any(x.uses_int8 and not x.multi_layer for x in backbones):
        # This caches the position embeddings that prediction uses, as constants for the graph.
        wrapper(*(spec.example for spec in wrapper.inputs.values()))
    model = export_graph(wrapper, wrapper.inputs, wrapper.output_names)
    (quantize_graph if uses_int8 else bind_weights)(model, get_weights(wrapper))
    for backbone in backbones:
        insert_encoder(model, backbone)
    if wrapper.takes_single_image:
        model.graph.CopyFrom(loop_over_slices(model.graph, input_axis=0, output_axis=0))
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    for output in model.graph.output:
        for index, axis in enumerate(output.type.tensor_type.shape.dim):
            if axis.dim_param or (wrapper.takes_single_image and index == 0):
                axis.dim_param = f"{output.name}_{index or 'rows'}"
    model.producer_name, model.producer_version = "foveate", version("foveate")
    metadata = {**metadata, **wrapper.metadata, "preprocessing": wrapper.preprocessing}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model
