"""Running an exported file by its metadata alone, as a user without Foveate does."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter

from foveate.data.image import ImageLoader
from foveate.data.resize import ResizeRule
from foveate.models.session import create_session

Arrays = Mapping[str, NDArray[Any]]


class OnnxFile:
    def __init__(self, path: Path) -> None:
        self.path, self.session = path, create_session(path, torch.get_num_threads())
        entries = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {key: json.loads(text) for key, text in entries.items()}

    def load_image(self, path: Path) -> NDArray[np.uint8]:
        image_loader = TypeAdapter(ImageLoader).validate_python(self.metadata["preprocessing"])
        resize_rule = TypeAdapter(ResizeRule).validate_python(self.metadata["preprocessing"])
        loaded_image = image_loader.load(path, min_size=resize_rule.decoded_size)
        original_size = loaded_image.width, loaded_image.height
        return resize_rule.resize_image(loaded_image.image, original_size)

    def run(self, inputs: Arrays) -> Arrays:
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, inputs), strict=True))
