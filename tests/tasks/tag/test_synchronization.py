"""A tagger's batch never makes the host wait for the device.

The meta device stands in for a GPU. Reading its tensors raises, and copies to it are counted.
"""

import traceback

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foveate.data.image import ImageLoader
from foveate.data.sample_photos import load_sample_photo
from foveate.engine.feature_extractor import FeatureExtractor
from foveate.tasks.tag.network import create_network, create_predictor
from foveate.tasks.tag.settings import TagSettings


class CopyRecorder(TorchFunctionMode):
    """Records the function that makes each copy from the host to the meta device."""

    def __init__(self):
        super().__init__()
        self.callers = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        output = function(*arguments, **keywords or {})
        is_copy = function in (torch.tensor, torch.as_tensor, Tensor.new_tensor) or (
            function is Tensor.to and arguments[0].is_cpu
        )
        if is_copy and output.is_meta:
            self.callers.append(traceback.extract_stack()[-2].name)
        return output


@torch.no_grad()
def test_pixels_are_the_only_copy_between_host_and_device():
    settings = TagSettings().with_overrides({"backbone.sizes": [28]})
    extractor = FeatureExtractor.from_settings(
        settings.backbone, ImageLoader(), torch.device("meta")
    )
    predictor = create_predictor(extractor, create_network(settings, extractor, class_count=3))
    images = extractor.load_images(3 * [load_sample_photo("chelsea")])
    predictor.forward(images)  # The first batch may create constants.
    with CopyRecorder() as recorder:
        assert predictor.forward(images).scores.shape == (3, 3)
    assert recorder.callers == ["stack_on_device"]
