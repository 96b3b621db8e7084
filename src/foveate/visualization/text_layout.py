"""Font selection, truncation and bidirectional layout for a line of text."""

from functools import lru_cache
from importlib.resources import files
from typing import NamedTuple

from PIL import ImageFont

_UNIFONT_SIZE = 16  # Its glyphs are 16-pixel bitmaps, which blur at smaller sizes.


class TextLayout(NamedTuple):
    """A line of `text` in left-to-right display order, and its `font`."""

    text: str
    font: ImageFont.FreeTypeFont | ImageFont.ImageFont

    @property
    def width(self) -> float:
        return self.font.getlength(self.text)

    @property
    def height(self) -> float:
        return getattr(self.font, "size", _UNIFONT_SIZE)


def layout_text(text: str, font_size: int, max_width: float) -> TextLayout:
    """Lay out `text` as one line, truncated in the middle if it is wider than `max_width`."""
    from arabic_reshaper import reshape  # A prediction that draws nothing needs neither.
    from bidi import get_display

    line = " ".join(text.encode(errors="replace").decode().split())
    font = _load_font(font_size, line.isascii())
    max_length = len(line) * max_width / max(font.getlength(line), 1)
    if max_length < len(line):
        half_length = max(1, int(max_length / 2) - 1)
        line = f"{line[:half_length]}..{line[-half_length:]}"
    return TextLayout(get_display(reshape(line)), font)


@lru_cache(16)
def _load_font(font_size: int, is_ascii: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return Pillow's smoother default font for ASCII text, and Unifont for any other text."""
    if is_ascii:
        return ImageFont.load_default(font_size)
    path, size = str(files(__package__) / "unifont.woff"), max(font_size, _UNIFONT_SIZE)
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)
