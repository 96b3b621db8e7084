import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from foveate.data.image import ImageLoader, read_upright_size
from foveate.data.resize import ResizeRule
from foveate.errors import UnreadableImageError

# For each EXIF orientation, the transform from the upright image to the stored pixels.
STORAGE_TRANSFORMS = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}
# Upright it is 32 wide and 64 high, red above and blue below. It is stored rotated by 90 degrees.
HEIC = Path(__file__).with_name("sideways.heic")


def load_pixels(source, **rules):
    return np.asarray(ImageLoader(**rules).load(source).image).astype(int)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_exif_orientation_is_applied(tmp_path, suffix, orientation, mode):
    upright = np.zeros((20, 40, 3), np.uint8)
    upright[:8, :16] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"image{suffix}"
    Image.fromarray(STORAGE_TRANSFORMS[orientation](upright)).convert(mode).save(path, exif=exif)
    loaded = ImageLoader().load(path)
    assert (loaded.width, loaded.height) == read_upright_size(path) == (40, 20)
    assert np.abs(load_pixels(path) - upright).mean() < 3


def test_sixteen_bit_levels_stay_distinct_and_follow_the_stored_rule(tmp_path):
    Image.fromarray(np.array([[0, 255, 1000, 4095]], np.uint16)).save(tmp_path / "deep.png")
    assert load_pixels(tmp_path / "deep.png")[0, :, 0].tolist() == [0, 16, 62, 255]
    assert load_pixels(tmp_path / "deep.png", levels=(0, 65535))[0, :, 0].tolist() == [0, 1, 4, 16]


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("P", "a.png"), ("RGB", "a.png")])
def test_color_modes_convert_to_rgb(tmp_path, mode, name):
    Image.new("RGB", (8, 8), "red").convert(mode).save(tmp_path / name)
    assert np.abs(load_pixels(tmp_path / name) - (255, 0, 0)).max() <= 3


def test_transparent_pixels_become_white(tmp_path):
    Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8)).save(tmp_path / "a.png")
    Image.fromarray(np.array([[0, 9]], np.uint8)).save(tmp_path / "b.png", transparency=9)
    for name in ("a.png", "b.png"):
        assert load_pixels(tmp_path / name).tolist() == [[[0, 0, 0], [255, 255, 255]]]


def test_truncated_file_is_rejected_and_not_modified(tmp_path):
    path = tmp_path / "truncated.jpg"
    Image.effect_noise((64, 64), 50).save(path)
    truncated = path.read_bytes()[: path.stat().st_size * 2 // 3]
    path.write_bytes(truncated)
    with pytest.raises(UnreadableImageError) as raised:
        ImageLoader().load(path, min_size=16)
    assert raised.value.subject == str(path)
    assert "truncated" in raised.value.cause
    assert path.read_bytes() == truncated


def test_square_resize_does_not_crop():
    tall = np.zeros((200, 20), np.uint8)
    tall[:20] = 255
    square = ResizeRule("square", 40, 40).resize_image(ImageLoader().load(tall).image)
    assert square[:3].min() > 240
    assert square[6:].max() < 15


def test_heic_orientation_is_applied():
    pytest.importorskip("pi_heif")
    pixels = load_pixels(HEIC)
    assert read_upright_size(HEIC) == pixels.shape[1::-1] == (32, 64)
    assert np.abs(pixels[[4, -4], 16] - [(255, 0, 0), (0, 0, 255)]).max() < 10


def test_heic_with_jpg_suffix_reports_the_missing_extra(tmp_path):
    (tmp_path / "a.jpg").write_bytes(HEIC.read_bytes())
    script = (
        "import sys; sys.modules['pi_heif'] = None;"
        "from foveate.data.image import ImageLoader; ImageLoader().load(sys.argv[1])"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "a.jpg"], capture_output=True
    )
    assert b"foveate[heic]" in process.stderr.splitlines()[-1]


def test_transparent_background_is_white_at_every_png_depth(public_data):
    paths = list((public_data / "formats/pngsuite").glob("tb*.png"))
    assert {path.name: load_pixels(path)[0, 0].tolist() for path in paths} == {
        path.name: [255, 255, 255] for path in paths
    }


def test_photos_in_all_eight_orientations_match(public_data):
    paths = sorted((public_data / "formats/exif").glob("*.jpg"))
    images = [ImageLoader().load(path, min_size=32).image for path in paths]
    squares = [ResizeRule("square", 32, 32).resize_image(image).astype(int) for image in images]
    assert len(squares) == 8
    assert all(np.abs(square - squares[0]).mean() < 5 for square in squares)


def test_every_png_variant_loads_as_rgb(public_data):
    paths = list((public_data / "formats/pngsuite").glob("*.png"))
    assert len(paths) > 150
    for path in paths:
        loaded = ImageLoader().load(path)
        assert (loaded.image.mode, loaded.image.size) == ("RGB", read_upright_size(path))
