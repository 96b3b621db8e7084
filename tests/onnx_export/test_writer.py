import numpy as np
import onnx
import pytest
import torch
from torch import nn

from foveate import FoveateError
from foveate.data.image import ImageLoader
from foveate.data.resize import ResizeRule
from foveate.data.sample_photos import load_sample_photo
from foveate.models.backbone import Backbone
from foveate.models.precision import disable_bfloat16
from foveate.models.split_backbone import SplitBackbone
from foveate.onnx_export.onnx_file import OnnxFile
from foveate.onnx_export.parity import compute_max_error
from foveate.onnx_export.wrapper import ImageExportWrapper
from foveate.onnx_export.writer import validate_output_path, write_onnx

VIT, MOBILENET = "vit_small_patch14_reg4_dinov2.lvd142m", "mobilenetv3_large_100.ra_in1k"


class Wrapper(ImageExportWrapper):
    """Exports `compute(network, images)`, and compares the file with `reference` in PyTorch."""

    output_names = ("first", "second")

    def __init__(self, network, compute, rule="square", size=56, takes_single_image=False):
        self.takes_single_image = takes_single_image
        self.resize_rule = ResizeRule(rule, size, size)
        super().__init__(ImageLoader(), self.resize_rule)
        self.network, self.compute, self.reference = network, compute, compute

    def forward(self, images):
        return self.compute(self.network, images)

    def compute_parity_error(self, image_path, outputs):
        loaded = ImageLoader().load(image_path, min_size=self.resize_rule.decoded_size)
        image = self.resize_rule.resize_image(loaded.image, (loaded.width, loaded.height))
        expected = self.reference(self.network, torch.from_numpy(image)[None])
        return max(map(compute_max_error, expected, outputs.values()))


def compute_colors(layer, images):
    colors = layer(images.float().mean((1, 2)) / 255)
    return colors, colors.argsort(dim=1, stable=True, descending=True)


def find_bright_rows(_, images):
    brightness = images[0].float().amax((1, 2))
    rows = (brightness > 250).nonzero()
    return torch.full((1,), rows.shape[0]), rows


def compute_features(backbone, images):
    return backbone(images)[:2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def assert_standard_operators(path):
    onnx.checker.check_model(path)
    assert [(opset.domain, opset.version) for opset in onnx.load(path).opset_import] == [("", 20)]


def test_file_has_metadata_and_takes_any_batch_size(path):
    assert write_onnx(Wrapper(nn.Linear(3, 5), compute_colors), {"task": "toy"}, path, []) < 1e-5
    assert_standard_operators(path)
    file = OnnxFile(path)
    assert (file.metadata["task"], file.metadata["preprocessing"]["size"]) == ("toy", 56)
    assert file.session.get_inputs()[0].shape == ["batch", 56, 56, 3]
    assert file.run({"pictures": np.zeros((7, 56, 56, 3), np.uint8)})["first"].shape == (7, 5)
    assert __file__.encode() not in path.read_bytes()


def test_per_image_wrapper_concatenates_a_variable_number_of_rows(path):
    write_onnx(Wrapper(None, find_bright_rows, "area", 64, takes_single_image=True), {}, path, [])
    assert_standard_operators(path)
    images = np.zeros((3, 9, 4, 3), np.uint8)
    images[0, 2:4] = images[2, 7] = 255
    counts, rows = OnnxFile(path).run({"pictures": images}).values()
    assert (counts.tolist(), rows.tolist()) == ([2, 0, 1], [[2], [3], [7]])


def test_file_that_differs_from_the_model_is_not_written(path):
    wrapper = Wrapper(nn.Linear(3, 5), compute_colors)
    wrapper.reference = lambda layer, images: compute_colors(layer, images.flip(3))
    with pytest.raises(FoveateError) as raised:
        write_onnx(wrapper, {}, path, [])
    assert (raised.value.subject, raised.value.__cause__) == (path, None)
    assert not list(path.parent.iterdir())


def test_export_failure_is_a_user_error(path):
    with pytest.raises(FoveateError) as raised:
        write_onnx(Wrapper(None, lambda _, x: (x, x) if x.any() else ()), {}, path, [])
    assert raised.value.subject == path
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("name", ["existing.onnx", "model.pt"])
def test_invalid_output_path_is_rejected(tmp_path, name):
    (tmp_path / "existing.onnx").touch()
    with pytest.raises(FoveateError) as raised:
        validate_output_path(tmp_path / name, overwrite=False)
    assert raised.value.subject == tmp_path / name


def test_int8_file_equals_int8_prediction(path):
    backbone = Backbone(VIT, image_size=56)
    backbone.precision = "int8"
    assert write_onnx(Wrapper(backbone, compute_features), {}, path, []) < 1e-4
    assert path.stat().st_size < 30e6


@pytest.mark.parametrize(("name", "int8"), [(VIT, True), (VIT, False), (MOBILENET, False)])
@pytest.mark.slow
def test_windows_are_cropped_from_images_of_any_size(path, name, int8):
    def encode_window(split, images):
        window = torch.tensor([[0.1, 0.2, 0.6, 0.7]]) + (images[0, 0, 0, 0] % 4) / 16
        embeddings, saliency = split.encode_windows(images.permute(0, 3, 1, 2), window, 98)
        return nn.functional.normalize(embeddings), saliency

    split = SplitBackbone(Backbone(name))
    split.backbone.precision = "int8" if int8 else "float"
    error = write_onnx(
        Wrapper(split, encode_window, "reduce", 98, takes_single_image=True), {}, path, []
    )
    assert error < (1e-4 if int8 else 0.01)


@pytest.mark.parametrize(
    ("name", "takes_single_image", "int8"),
    [(VIT, False, False), (VIT, True, False), (VIT, True, True), (MOBILENET, False, False)],
)
@pytest.mark.slow
def test_multi_layer_backbone_takes_any_size(path, name, takes_single_image, int8):
    backbone = Backbone(name, multi_layer=True)
    backbone.precision = "int8" if int8 else "float"
    write_onnx(Wrapper(backbone, compute_features, "area", 96, takes_single_image), {}, path, [])
    assert_standard_operators(path)
    file = OnnxFile(path)
    for size in ((32, 32), (1824, 32), (64, 928)):
        images = np.array(load_sample_photo("coffee").resize(size))[None]
        actual = file.run({"pictures": images})["first"]
        with torch.no_grad(), disable_bfloat16():
            expected = backbone(torch.from_numpy(images)).feature_map
        np.testing.assert_allclose(actual, expected, atol=1e-5 if int8 else 0.01)
