"""The export interface of a task: its inference as one module, and a parity check."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import nn

from foveate.data.image import ImageLoader
from foveate.data.resize import ResizeRule
from foveate.data.sample_photos import load_sample_photo
from foveate.models.tracing import InputSpec
from foveate.onnx_export.onnx_file import Arrays, OnnxFile
from foveate.onnx_export.parity import TOLERANCE, compute_max_error, minimize_over_ties

_PHOTO_SIZES = {
    "astronaut": (512, 512),
    "chelsea": (451, 300),
    "coffee": (1500, 700),
    "rocket": (240, 400),
}
_EXIF_ROTATE_90 = 6


class ExportWrapper(nn.Module, ABC):
    """The module to export. `forward` takes `inputs`, and returns a tensor per output name.

    Every network that `forward` runs must be a submodule.

    Attributes:
        metadata: Additional entries for the file's metadata.
        takes_single_image: `forward` takes a batch of one, and the file loops over the batch and
            concatenates the outputs. That allows a different number of rows for each image.
        all_outputs_empty: Whether no test input so far had a prediction above the threshold.
    """

    inputs: Mapping[str, InputSpec]
    output_names: Sequence[str]
    metadata: Mapping[str, object] = {}
    preprocessing: Mapping[str, object] | None = None
    takes_single_image: bool = False
    all_outputs_empty: bool = False

    @abstractmethod
    def create_test_inputs(self, image_paths: Sequence[Path]) -> Mapping[str, Any]:
        """Return the inputs of the parity check by name, including the user's `image_paths`."""

    @abstractmethod
    def measure_error(self, file: OnnxFile, test_input: Any) -> float:
        """Return the distance between the final results of `file` and of the model."""


class ImageExportWrapper(ExportWrapper):
    """An export wrapper whose `forward` takes uint8 RGB images [B, H, W, 3]."""

    def __init__(self, image_loader: ImageLoader, resize_rule: ResizeRule) -> None:
        super().__init__()
        self.preprocessing = asdict(image_loader) | asdict(resize_rule)
        image = torch.from_numpy(resize_rule.resize_image(load_sample_photo("chelsea")))
        axes = {} if resize_rule.rule == "square" else {1: "height", 2: "width"}
        if self.takes_single_image:
            self.inputs = {"pictures": InputSpec(image[None], axes)}
        else:
            self.inputs = {"pictures": InputSpec(image.expand(2, -1, -1, -1), {0: "batch"} | axes)}

    @abstractmethod
    def compute_parity_error(self, image_path: Path, outputs: Arrays) -> float:
        """Return the distance between the file's `outputs` for one image and `predict`'s result."""

    def create_test_inputs(self, image_paths: Sequence[Path]) -> Mapping[str, Path | Image.Image]:
        checkerboard = (np.indices((91, 37)) // 5).sum(0) % 2
        return {
            **{str(path): path for path in image_paths},
            **{name: load_sample_photo(name).resize(size) for name, size in _PHOTO_SIZES.items()},
            "a checkerboard": Image.fromarray((255 * checkerboard).astype(np.uint8)),
        }

    def measure_error(self, file: OnnxFile, test_input: Path | Image.Image) -> float:
        if isinstance(test_input, Image.Image):  # A rotated JPEG also checks the preprocessing.
            with tempfile.TemporaryDirectory() as directory:
                path, exif = Path(directory, "image.jpg"), Image.Exif()
                exif[ExifTags.Base.Orientation] = _EXIF_ROTATE_90
                test_input.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=92)
                return self.measure_error(file, path)
        image = file.load_image(test_input)
        single_outputs = file.run({"pictures": image[None]})
        batch_outputs = file.run({"pictures": np.stack([image[::-1], 255 - image, image])})
        last_outputs = {
            name: rows[len(rows) - len(single_outputs[name]) :]
            for name, rows in batch_outputs.items()
        }
        compare = partial(self.compute_parity_error, test_input)
        batch_error = max(compute_max_error(single_outputs[k], x) for k, x in last_outputs.items())
        if batch_error > TOLERANCE:  # The batch size can decide a tie too.
            batch_error = minimize_over_ties(partial(compare, last_outputs))
        return max(minimize_over_ties(partial(compare, single_outputs)), batch_error)
