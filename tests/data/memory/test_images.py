import io
import os

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from tiny_runs import draw_random_image

from foveate import FoveateError, ImageArray
from foveate.data.image import ImageLoader
from foveate.data.inputs import is_single_image, iterate_images

PIXELS = np.array(draw_random_image(0)) // 8  # Dark, so that contrast stretching would show.
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def load_pixels(inputs, **loader_options):
    loader = ImageLoader(**loader_options)
    return np.stack([loader.load(source).image for source in iterate_images(inputs)])


SINGLE_IMAGES = {
    "bytes": lambda: encode_png(PIXELS),
    "bytearray": lambda: bytearray(encode_png(PIXELS)),
    "file": lambda: io.BytesIO(encode_png(PIXELS)),
    "channels first": lambda: PIXELS.transpose(2, 0, 1),
    "0..1": lambda: PIXELS / 255,
    "0..255": lambda: PIXELS.astype(np.float32),
    "int64": lambda: PIXELS.astype(np.int64),
    "tensor": lambda: TENSOR,
    "tensor with gradient": lambda: (TENSOR / 255).requires_grad_(),
    "bfloat16": lambda: (TENSOR / 255).bfloat16(),
    "bgr": lambda: ImageArray(PIXELS[..., ::-1], channel_order="bgr"),
    "bgra": lambda: ImageArray(
        np.dstack([PIXELS[..., ::-1], np.full_like(PIXELS[..., 0], 255)]), channel_order="bgr"
    ),
    "-1..1": lambda: ImageArray(TENSOR / 127.5 - 1, value_range=(-1, 1)),
}


@pytest.mark.parametrize("legacy_decoding", [False, True])
@pytest.mark.parametrize("name", SINGLE_IMAGES)
def test_single_image_gives_the_same_pixels(name, legacy_decoding):
    image = SINGLE_IMAGES[name]()
    assert is_single_image(image)
    np.testing.assert_array_equal(load_pixels(image, legacy_decoding=legacy_decoding), [PIXELS])


class MapStyleDataset:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return TENSOR, index


@pytest.mark.parametrize(
    "inputs",
    [
        np.stack([PIXELS] * 2),
        torch.stack([TENSOR] * 2) / 255,
        [TENSOR[None], encode_png(PIXELS)],
        [(PIXELS, "cat"), (PIXELS, ["cat", "dog"])],
        MapStyleDataset(),
        torch.utils.data.DataLoader(MapStyleDataset(), batch_size=2),
        pd.DataFrame({"label": ["cat", "dog"], "image": [PIXELS, encode_png(PIXELS)]}),
        pd.Series([PIXELS] * 2),
    ],
    ids=lambda inputs: type(inputs).__name__,
)
def test_collection_gives_each_image(inputs):
    assert not is_single_image(inputs)
    np.testing.assert_array_equal(load_pixels(inputs), [PIXELS] * 2)


@pytest.mark.parametrize(
    ("array", "declaration", "expected_shape"),
    [
        (np.zeros((3, 8, 3), np.uint8), {"layout": "chw"}, (1, 8, 3)),
        (np.zeros((2, 4, 8, 3), np.uint8), {"layout": "nhwc"}, (2, 4, 8)),
        (np.zeros((100, 64, 64), np.uint16), {"layout": "nhw"}, (100, 64, 64)),
        (np.zeros((100, 64, 48), np.uint8), {"layout": "nhw"}, (100, 64, 48)),
        (np.zeros((13, 8, 9), np.uint16), {"layout": "chw"}, (1, 8, 9)),
        (TENSOR / 10 - 2, {"value_range": (-2, 2)}, (1, 64, 96)),
        (PIXELS + 0.5, {"value_range": "native"}, (1, 64, 96)),
        (np.full((8, 9), np.nan), {"value_range": (0, 1)}, (1, 8, 9)),
    ],
)
def test_ambiguous_array_is_rejected_until_declared(array, declaration, expected_shape):
    with pytest.raises(FoveateError) as raised:
        load_pixels(array)
    assert str(tuple(array.shape)) in str(raised.value)
    assert str(array.dtype).removeprefix("torch.") in str(raised.value)
    assert load_pixels(ImageArray(array, **declaration)).shape[:3] == expected_shape


@pytest.mark.parametrize(
    "declaration",
    [{"layout": "nchw"}, {"channel_order": "BRG"}, {"value_range": (1, 0)}, {"value_range": 255}],
)
def test_invalid_declaration_is_rejected(declaration):
    with pytest.raises(FoveateError, match=next(iter(declaration))):
        ImageArray(PIXELS, **declaration)


@pytest.mark.parametrize(
    "inputs",
    [
        None,
        7,
        {"image": PIXELS},
        [(PIXELS, PIXELS)],
        io.StringIO("text"),
        b"corrupt",
        PIXELS.astype(complex),
        pd.DataFrame({"left": ["a.jpg"], "right": ["b.jpg"]}),
    ],
    ids=lambda inputs: type(inputs).__name__,
)
def test_other_input_is_rejected(inputs):
    with pytest.raises(FoveateError):
        load_pixels(inputs)


def test_tensor_is_copied_before_its_buffer_is_reused():
    buffer = TENSOR.clone()
    [source] = iterate_images(buffer)
    buffer.zero_()
    np.testing.assert_array_equal(ImageLoader().load(source).image, PIXELS)


def test_file_is_read_from_its_start_and_keeps_its_position():
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "PNG")
    for position in (file.tell(), 5):
        file.seek(position)
        np.testing.assert_array_equal(load_pixels(file), [PIXELS])
        assert file.tell() == position


def test_unseekable_file_is_read():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, encode_png(PIXELS[:8, :8]))
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb") as pipe:
        np.testing.assert_array_equal(load_pixels(pipe), [PIXELS[:8, :8]])


@pytest.mark.parametrize("divisor", [1, 255])
def test_value_range_is_inferred_over_the_batch(divisor):
    batch = np.stack([PIXELS % 2, PIXELS])
    np.testing.assert_array_equal(load_pixels(torch.from_numpy(batch) / divisor), batch)
