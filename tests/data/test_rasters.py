"""Images with more than 8 bits or with extra bands: decoding, and the fitted rule."""

import json
import tracemalloc
from dataclasses import asdict

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image
from pydantic import TypeAdapter
from scipy.ndimage import gaussian_filter

import foveate
from foveate.data.dataset import Box, Sample
from foveate.data.image import ImageLoader, _warn_once, read_exif, read_upright_size
from foveate.data.image_io.decoding import read_pixel_count
from foveate.data.image_scan import scan_images
from foveate.engine.migrations import migrate_manifest
from foveate.errors import UnreadableImageError

HEIGHT, WIDTH = 40, 56


def create_texture(seed, band_count=1):
    """A well-exposed 8-bit image, [height, width, bands]."""
    noise = np.random.default_rng(seed).normal(size=(HEIGHT, WIDTH, band_count))
    smooth = gaussian_filter(noise, (2, 2, 0))
    return (128 + 80 * smooth / smooth.std((0, 1))).clip(0, 255).round().astype(np.uint8)


def write_tiff(path, array, **options):
    band_count = np.atleast_3d(array).shape[2]
    if band_count > 1:
        options = {"photometric": "minisblack", "planarconfig": "contig"} | options
    tifffile.imwrite(path, array.squeeze(), **options)
    return path


def write_images(directory, arrays, **options):
    return [write_tiff(directory / f"{i}.tif", array, **options) for i, array in enumerate(arrays)]


def declare_nodata(value):
    return {"extratags": [(42113, "s", 0, str(value))]}


def fit_loader(paths, labels=None):
    samples = [Sample(p, frozenset({str(x)})) for p, x in zip(paths, labels or (), strict=False)]
    return scan_images(paths).fit_image_loader(paths, samples)


def load_pixels(source, loader=None):
    return np.asarray((loader or ImageLoader()).load(source).image).astype(int)


@pytest.mark.parametrize("band_count", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "offset", "gain"),
    [
        (np.uint16, 51250, 1),
        (np.uint16, 0, 16),
        (np.int16, -3000, 7),
        (np.uint32, 4e9, 1),
        (np.float16, 0, 1 / 255),
        (np.float32, -1e-9, 1e-11),
        (np.float64, 1, 1e-12),
    ],
)
def test_any_linear_encoding_is_restored(tmp_path, dtype, offset, gain, band_count):
    textures = [create_texture(seed, band_count) for seed in range(3)]
    arrays = [(offset + gain * texture.astype(float)).astype(dtype) for texture in textures]
    paths = write_images(tmp_path, arrays)
    loader = fit_loader(paths)
    assert abs(load_pixels(paths[0], loader) - textures[0]).max() <= 1
    np.testing.assert_array_equal(load_pixels(arrays[0], loader), load_pixels(paths[0], loader))


@pytest.mark.parametrize(
    ("dtype", "nodata", "is_declared"),
    [
        (np.uint16, 65535, True),
        (np.int16, 12345, True),
        (np.int16, -9999, False),
        (np.int16, -32768, False),
        (np.float32, -9999, False),
        (np.float32, np.finfo(np.float32).min, False),
        (np.float32, np.finfo(np.float32).min, True),
        (np.float32, 9.96921e36, False),
        (np.float32, np.nan, True),
        (np.float32, np.inf, False),
    ],
)
def test_nodata_is_black_and_does_not_affect_levels(tmp_path, dtype, nodata, is_declared):
    textures = [create_texture(seed) for seed in range(3)]
    arrays = [texture.astype(dtype) + 500 for texture in textures]
    arrays[0][:, :35], arrays[1][:] = nodata, nodata
    textures[0][:, :35] = 0
    paths = write_images(tmp_path, arrays, **(declare_nodata(nodata) if is_declared else {}))
    loader = fit_loader(paths)
    for source in (paths[0], arrays[0]):
        assert abs(load_pixels(source, loader) - textures[0]).max() == 0
    assert not load_pixels(paths[1], loader).any()


@pytest.mark.parametrize("image_count", [1, 4])
@pytest.mark.parametrize(
    ("region", "value", "tolerance"),
    [
        (np.s_[5, 5], 65535, 0),
        (np.s_[5, 5], 0, 0),
        (np.s_[5:7, 5:7], 60000, 15),
        (np.s_[:10], 0, 1),
        (np.s_[:10], 65535, 15),
    ],
)
def test_outliers_do_not_reduce_contrast(tmp_path, region, value, tolerance, image_count):
    textures = [create_texture(seed) for seed in range(4)]
    arrays = [texture.astype(np.uint16) + 3000 for texture in textures]
    for array in arrays[:image_count]:
        array[region] = value
    paths = write_images(tmp_path, arrays)
    assert abs(load_pixels(paths[0], fit_loader(paths)) - textures[0])[10:].max() <= tolerance


def test_predictive_outlier_keeps_its_contrast(tmp_path):
    arrays = [create_texture(seed).astype(np.uint16) + 3000 for seed in range(12)]
    for index, temperature in enumerate([6000] * 4 + [9000] * 4):
        arrays[index][index : index + 2, 5:7] = temperature
    paths = write_images(tmp_path, arrays)
    loader = fit_loader(paths, "aaaabbbbcccc")
    warm, hot, background = (load_pixels(paths[i], loader) for i in (0, 4, 8))
    assert background.max() + 60 < warm.max() < hot.max() - 60
    assert np.ptp(background) > 80


def test_image_with_few_values_is_scaled_linearly(tmp_path):
    array = np.tile(np.repeat(np.array([0, 255, 1000, 4095], np.uint16), 16), (64, 1))
    [path] = write_images(tmp_path, [array])
    assert load_pixels(path, fit_loader([path]))[0, ::16, 0].tolist() == [0, 16, 62, 255]


def test_brightness_is_comparable_between_images(tmp_path):
    texture = create_texture(0).astype(np.uint16)
    paths = write_images(tmp_path, [texture + 51000, texture + 51255])
    loader = fit_loader(paths)
    assert load_pixels(paths[0], loader).max() <= load_pixels(paths[1], loader).min()


@pytest.mark.parametrize("suffix", ["png", "jp2", "ppm"])
def test_12_bit_color_keeps_its_depth(tmp_path, suffix):
    texture = create_texture(0, 3)
    array = texture.astype(np.uint16) * 16
    content = {
        "png": imagecodecs.png_encode(array),
        "jp2": imagecodecs.jpeg2k_encode(array, reversible=True),
        "ppm": f"P6 {WIDTH} {HEIGHT} 65535\n".encode() + array.astype(">u2").tobytes(),
    }[suffix]
    (path := tmp_path / f"image.{suffix}").write_bytes(content)
    assert abs(load_pixels(path, fit_loader([path])) - texture).max() == 0


@pytest.mark.parametrize("band_count", [2, 3, 6])
@pytest.mark.parametrize(
    ("is_planar", "options"),
    [
        (False, {"planarconfig": "contig", "compression": "lzw", "predictor": True}),
        (False, {"planarconfig": "contig", "byteorder": ">", "bigtiff": True, "tile": (16, 16)}),
        (False, {}),
        (True, {"planarconfig": "separate", "compression": "deflate"}),
        (True, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (True, {"ome": True, "metadata": {"axes": "CYX"}}),
        (True, {}),
    ],
)
def test_any_tiff_layout_equals_the_array(tmp_path, band_count, is_planar, options):
    array = create_texture(0, band_count).astype(np.uint16) * 9
    stored = array.transpose(2, 0, 1) if is_planar else array
    tifffile.imwrite(path := tmp_path / "image.tif", stored, photometric="minisblack", **options)
    loader = fit_loader([path])
    assert read_upright_size(path) == (WIDTH, HEIGHT)
    np.testing.assert_array_equal(load_pixels(path, loader), load_pixels(array, loader))
    assert abs(load_pixels(path, loader)[..., 0] - array[..., 0] // 9).max() == 0


def test_file_of_a_multifile_ome_series_gives_its_own_image(tmp_path):
    planes = "".join(
        f'<TiffData FirstT="{i}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{i}.tif">urn:uuid:{i}</UUID></TiffData>'
        for i in range(2)
    )
    textures = [create_texture(seed) for seed in range(2)]
    for index, texture in enumerate(textures):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{index}"><Image><Pixels Type="uint16" '
            f'DimensionOrder="XYZCT" SizeX="{WIDTH}" SizeY="{HEIGHT}" SizeZ="1" SizeC="1" '
            f'SizeT="2">{planes}</Pixels></Image></OME>'
        )
        array = texture.astype(np.uint16) * 257
        write_tiff(tmp_path / f"{index}.tif", array, description=xml, metadata=None)
    assert tifffile.imread(tmp_path / "1.tif").shape == (2, HEIGHT, WIDTH)
    assert abs(load_pixels(tmp_path / "1.tif") - textures[1]).max() == 0


@pytest.mark.parametrize("shape", [(HEIGHT, WIDTH, 1), (1, HEIGHT, WIDTH), (1, 1, HEIGHT, WIDTH)])
@pytest.mark.parametrize(("dtype", "gain"), [(np.uint8, 1), (np.uint16, 257)])
def test_axes_of_length_one_are_ignored(tmp_path, shape, dtype, gain):
    texture = create_texture(0)
    tifffile.imwrite(path := tmp_path / "a.tif", texture.reshape(shape).astype(dtype) * gain)
    assert read_upright_size(path) == (WIDTH, HEIGHT)
    assert abs(load_pixels(path) - texture).max() == 0


def test_time_series_gives_its_first_frame(tmp_path):
    frames = create_texture(0, 5).transpose(2, 0, 1).astype(np.uint16) * 257
    tifffile.imwrite(path := tmp_path / "stack.tif", frames, imagej=True, metadata={"axes": "TYX"})
    np.testing.assert_array_equal(load_pixels(path), load_pixels(frames[0]))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_16_bit_image_is_oriented_like_an_8_bit_image(tmp_path, suffix, orientation):
    texture, exif = create_texture(0)[..., 0], Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path_8_bit, path_16_bit = tmp_path / "shallow.png", tmp_path / f"deep.{suffix}"
    Image.fromarray(texture).save(path_8_bit, exif=exif)
    Image.fromarray(texture.astype(np.uint16) * 257).save(path_16_bit, exif=exif)
    np.testing.assert_array_equal(load_pixels(path_16_bit), load_pixels(path_8_bit))
    assert read_upright_size(path_16_bit) == read_upright_size(path_8_bit)


def test_exif_of_a_multiband_tiff_is_read(tmp_path):
    timestamp = "2020:01:02 03:04:05"
    path = write_tiff(tmp_path / "a.tif", np.ones((9, 9, 7), np.float32), datetime=timestamp)
    assert read_exif(path)[ExifTags.Base.DateTime] == timestamp


def test_min_is_white_is_inverted(tmp_path):
    texture = create_texture(0)
    array = 65535 - texture.astype(np.uint16) * 257
    path = write_tiff(tmp_path / "a.tif", array, photometric="miniswhite")
    assert abs(load_pixels(path) - texture).max() == 0


@pytest.mark.parametrize(("dtype", "gain"), [(np.uint8, 1), (np.uint16, 16)])
@pytest.mark.parametrize("declaration", ["unspecified", "unassalpha", "assocalpha", "png"])
def test_uninformative_fourth_band_leaves_rgb_unchanged(tmp_path, declaration, dtype, gain):
    textures = [create_texture(seed, 4) for seed in range(16)]
    arrays = [texture.astype(dtype) * gain for texture in textures]
    if declaration == "png":
        paths = [tmp_path / f"{index}.png" for index in range(len(arrays))]
        for path, array in zip(paths, arrays, strict=True):
            path.write_bytes(imagecodecs.png_encode(array))
    else:
        paths = write_images(tmp_path, arrays, photometric="rgb", extrasamples=[declaration])
    loader = fit_loader(paths, "ab" * 8)
    for source in (paths[0], arrays[0]):
        assert abs(load_pixels(source, loader) - textures[0][..., :3]).max() == 0


@pytest.mark.parametrize(("dtype", "gain"), [(np.uint8, 1), (np.uint16, 257)])
@pytest.mark.parametrize("declaration", ["unassalpha", "assocalpha"])
def test_real_alpha_is_composited(tmp_path, declaration, dtype, gain):
    texture = create_texture(0, 4)
    texture[..., 3], texture[:10, :, 3], texture[10] = 255, 0, (255, 0, 0, 51)
    expected = load_pixels(texture)
    if declaration == "assocalpha":
        texture[..., :3] = texture[..., :3] * (texture[..., 3:] / 255) + 0.5
    options = {"photometric": "rgb", "extrasamples": [declaration]}
    path = write_tiff(tmp_path / "a.tif", texture.astype(dtype) * gain, **options)
    assert expected[10, 0].tolist() == [255, 204, 204]
    assert abs(load_pixels(path, fit_loader([path])) - expected).max() <= 1


@pytest.mark.parametrize(("band_count", "signal_band"), [(4, 3), (7, 5)])
def test_band_that_alone_holds_the_signal_is_shown(tmp_path, band_count, signal_band):
    arrays = [create_texture(seed, band_count).astype(np.uint16) for seed in range(24)]
    for index, array in enumerate(arrays[::2]):
        array[index : index + 12, 5:17, signal_band] += 600
    loader = fit_loader(write_images(tmp_path, arrays), "ab" * 12)
    mixing = np.array(loader.band_rules[0].mixing)
    np.testing.assert_array_equal(mixing.sum(1), 3 * (np.arange(band_count) == signal_band))
    assert load_pixels(arrays[0], loader)[:12, 5:17].min() > load_pixels(arrays[1], loader).max()


def test_color_and_extra_band_are_both_shown_if_both_hold_signal(tmp_path):
    arrays = [create_texture(seed, 4).astype(np.uint16) for seed in range(32)]
    for index, array in enumerate(arrays):
        array[..., 2] += 200 * (index % 2)
        array[..., 3] += 200 * (index // 2 % 2)
    [rule] = fit_loader(write_images(tmp_path, arrays), "abcd" * 8).band_rules
    assert np.any(rule.mixing, axis=1).all()
    np.testing.assert_allclose(np.sum(rule.mixing, axis=0), 1)


def test_boxes_select_the_band_that_shows_their_objects(tmp_path):
    arrays, boxes = [create_texture(seed, 4).astype(np.uint16) for seed in range(16)], []
    for index, array in enumerate(arrays):
        array[index : index + 10, 5:15, 3] += 400
        boxes.append(Box("animal", (5, index, 15, index + 10)))
    paths = write_images(tmp_path, arrays)
    samples = [
        Sample(path, frozenset({box.class_name}), boxes=(box,))
        for path, box in zip(paths, boxes, strict=True)
    ]
    [rule] = scan_images(paths).fit_image_loader(paths, samples).band_rules
    assert rule.mixing[3] == (1, 1, 1)


def test_mixed_dataset_has_a_rule_for_each_layout(tmp_path):
    texture = create_texture(0, 3)
    arrays = [texture, texture.astype(np.uint16) * 16, texture / 255e3, texture[..., 0] - 900.0]
    paths = write_images(tmp_path, arrays)
    loader = fit_loader(paths)
    for path, expected in zip(paths, [texture] * 3 + [texture[..., :1]], strict=True):
        assert abs(load_pixels(path, loader) - expected).max() == 0
    restored = TypeAdapter(ImageLoader).validate_json(json.dumps(asdict(loader), allow_nan=False))
    assert restored == loader


@pytest.mark.parametrize(
    ("dtype", "offset", "gain"),
    [(np.uint16, 51250, 1), (np.uint16, 0, 16), (np.float32, 0, 1 / 255), (np.int64, 0, 1)],
)
@pytest.mark.parametrize("band_count", [1, 3, 5])
def test_loader_without_rules_auto_scales_a_raster(dtype, offset, gain, band_count):
    texture = create_texture(0, band_count)
    array = (offset + gain * texture.astype(float)).astype(dtype)
    assert abs(load_pixels(array) - texture[..., :3]).max() <= 1


@pytest.mark.parametrize("shape", [(5,), (0, 4), (2, 8, 8, 3)])
def test_array_that_is_not_an_image_is_rejected(shape):
    with pytest.raises(UnreadableImageError):
        load_pixels(np.zeros(shape, np.uint16))


@pytest.mark.parametrize("kind", ["png", None, "lzw", "deflate"])
def test_truncated_file_is_rejected(tmp_path, kind):
    array, path = create_texture(0, 3).astype(np.uint16) * 16, tmp_path / "image"
    if kind == "png":
        content = imagecodecs.png_encode(array)
    else:
        content = write_tiff(path, array, compression=kind, rowsperstrip=8).read_bytes()
    for length in (4, 8, 30, 150, len(content) // 2, len(content) - 40):
        path.write_bytes(content[:length])
        with pytest.raises(UnreadableImageError):
            load_pixels(path)


@pytest.mark.parametrize("size", [30_000, 20_000])
def test_oversized_tiff_is_rejected_before_decoding(tmp_path, size):
    path = write_tiff(tmp_path / "a.tif", np.ones((16, 16, 6), np.float32), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages[0].tags[name].overwrite(size)
    with pytest.raises(UnreadableImageError) as raised:
        load_pixels(path)
    assert isinstance(raised.value.__cause__, Image.DecompressionBombError)


def test_tiff_with_too_many_bands_is_rejected(tmp_path):
    with pytest.raises(UnreadableImageError):
        load_pixels(write_tiff(tmp_path / "a.tif", np.ones((2, 2, 513), np.uint16)))


def test_only_copies_of_rasters_are_near_duplicates(tmp_path):
    thermal = [create_texture(seed).astype(np.uint16) + 51250 for seed in range(6)]
    for array in thermal:
        array[3, 3] = 65535
    flat = [np.full((HEIGHT, WIDTH), level, np.uint16) for level in (51000, 52000)]
    multiband = [np.dstack([create_texture(9, 3), create_texture(seed)]) for seed in (7, 8)]
    (directory := tmp_path / "a").mkdir()
    paths = write_images(directory, [thermal[0] - 1, *thermal, *flat, *multiband])
    assert scan_images(paths).near_duplicates == [paths[:2]]
    assert foveate.check(tmp_path).counts.image_count == len(paths)


def test_image_in_another_unit_gives_one_warning(tmp_path, capsys):
    array = create_texture(0).astype(np.uint16) + 30000
    loader = fit_loader(write_images(tmp_path, [array]))
    _warn_once.cache_clear()
    load_pixels(array, loader)
    assert capsys.readouterr().err.count("Warning") == 0
    load_pixels(array / 100, loader), load_pixels(array / 200, loader)
    assert capsys.readouterr().err.count("Warning") == 1


def test_format_1_keeps_its_decoding(tmp_path):
    manifest = {"format_version": 1, "preprocessing": {"background": [255] * 3, "levels": None}}
    loader = TypeAdapter(ImageLoader).validate_python(migrate_manifest(manifest)["preprocessing"])
    color = create_texture(0, 3).astype(np.uint16) * 16
    (path := tmp_path / "color.png").write_bytes(imagecodecs.png_encode(color))
    np.testing.assert_array_equal(load_pixels(path, loader), color >> 8)
    assert np.unique(load_pixels(create_texture(0) + 51250.0, loader)).tolist() == [199, 200]


def test_pixel_count_is_read_without_copying_the_file(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.zeros((2000, 3000), np.uint16))
    with path.open("rb") as file:
        tracemalloc.start()
        try:
            assert read_pixel_count(file) == 2000 * 3000
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 4


def test_pixel_count_ignores_files_that_the_metadata_names(tmp_path):
    tifffile.imwrite(tmp_path / "b.tif", np.zeros((20, 30), np.uint16), ome=True)
    uuid = '<UUID FileName="b.tif">urn:uuid:0</UUID></TiffData>'
    description = tifffile.tiffcomment(tmp_path / "b.tif").replace(' UUID="', ' Name="')
    description = description.replace('PlaneCount="1"/>', f'PlaneCount="1">{uuid}')
    assert uuid in description
    pixels = np.zeros((2, 3), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", pixels, description=description, metadata=None)
    opened_names, open_handle = [], tifffile.FileHandle.open

    def record_open(handle):
        open_handle(handle)
        opened_names.append(handle.name)

    with pytest.MonkeyPatch.context() as patch, (tmp_path / "a.tif").open("rb") as file:
        patch.setattr(tifffile.FileHandle, "open", record_open)
        read_pixel_count(file)
    assert opened_names and "b.tif" not in opened_names
