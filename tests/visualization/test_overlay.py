import numpy as np
import pytest
from PIL import Image
from tag_data import draw_tag_image

from foveate.data.image import ImageLoader
from foveate.visualization.overlay import BoxOverlay, Overlay
from foveate.visualization.text_layout import layout_text


def render_caption(caption, size=(300, 200)):
    source = ImageLoader().load(Image.new("RGB", size, "white"))
    return np.array(Overlay([BoxOverlay(caption, (0, 0, *size))]).render_image(source))


@pytest.mark.parametrize("pair", ["高低", "жю", "한글", "ab", "กข", "אב", "éñ"])
def test_glyphs_of_each_script_render_differently(pair):
    assert not np.array_equal(*map(render_caption, pair))


def test_right_to_left_text_is_reordered_for_display():
    assert layout_text("אבג", 16, 200).text == "גבא"


@pytest.mark.parametrize("size", [(8, 8), (160, 120), (3000, 6), (6, 3000), (4000, 3000)])
def test_caption_is_legible_and_fits_the_image(size):
    image = render_caption("H" * 200, size)
    text_pixels = (image.max(2) < 90).nonzero()
    assert np.ptp(text_pixels[0]) >= max(6, max(size) / 60)
    assert text_pixels[1].max() < image.shape[1] - 1


def test_results_and_evaluations_have_html_representations(
    tagger, classifier, detector, tag_test_labels
):
    for model in (tagger, classifier, detector):
        assert (
            '<img src="data:image/jpeg'
            in model.predict(draw_tag_image(square=(9, 9)))._repr_html_()
        )
    assert "<td>square</td>" in tagger.evaluate(tag_test_labels)._repr_html_()
