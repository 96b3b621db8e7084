import pytest

from foveate.tasks.glimpses.layouts import dump_layout, keep_scales, list_layouts, parse_layout
from foveate.tasks.glimpses.settings import GlimpseSettings


def list_default_layouts(*sizes):
    return list_layouts(GlimpseSettings(), sizes, patch_size=14)


@pytest.mark.parametrize("size", [(32, 32), (256, 256), (320, 240)])
def test_small_images_have_no_layout(size):
    assert list_default_layouts(size, size, (4000, 3000)) == []


@pytest.mark.parametrize("size", [(500, 375), (1360, 800), (3000, 4000), (9000, 300)])
def test_decoded_image_has_the_pixels_of_every_window(size):
    layouts = list_default_layouts(size)
    assert layouts
    for layout in layouts:
        x1, y1, x2, y2 = layout.make_window_grids()[-1][0].tolist()
        scale = min(1, layout.source_size / min(size))
        window_area = (x2 - x1) * size[0] * (y2 - y1) * size[1] * scale**2
        assert window_area >= (0.95 * layout.glimpse_size) ** 2
        assert parse_layout(dump_layout(layout)) == layout


def test_dropping_fine_scales_lowers_the_decoded_size_only_where_that_saves_time():
    for size, is_lower in (((4000, 3000), True), ((1360, 800), False)):
        layout = list_default_layouts(size)[-1]
        expected_scales = layout.scales[:1] if is_lower else layout.scales[1:]
        reduced_layout = keep_scales(layout, expected_scales, [size])
        assert reduced_layout.scales == expected_scales
        assert (reduced_layout.source_size < layout.source_size) == is_lower
