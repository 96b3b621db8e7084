"""A task-independent description of what to draw on an image, and its renderer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from foveate.data.dataset import BoxXYXY
from foveate.data.image import LoadedImage
from foveate.visualization.text_layout import layout_text

Point = tuple[float, float]

# Light enough for black text, and distinct under the common types of color blindness.
_PALETTE = ("#E69F00", "#56B4E9", "#2FC79B", "#F0E442", "#E694C1", "#FF7F45", "#A6A6FF")
_MIN_BRIGHTNESS = 0.25
_MAX_SPARSE_BOX_COUNT = 12
_MIN_IMAGE_SIZE, _UPSCALED_IMAGE_SIZE = 100, 320


@dataclass(frozen=True)
class BoxOverlay:
    """A captioned box and an optional point in it, in pixels.

    A box with an empty caption is context, and has a thinner outline.
    """

    caption: str
    box: BoxXYXY
    point: Point | None = None
    color_index: int = 0

    @property
    def color(self) -> str:
        return _PALETTE[self.color_index % len(_PALETTE)]


@dataclass(frozen=True)
class Overlay:
    """The annotations to draw on one image.

    Attributes:
        boxes: The boxes, in descending order of importance.
        trajectory: Points to connect and number, such as glimpse centers.
        heatmap: [H, W], covering the whole image, which is dimmed where the values are low.
        links: Pairs of points to connect, such as the centers of an attention query and key.
        windows: The windows of the glimpses. Where there are any, `trajectory` has their centers,
            and their numbers are drawn in their corners instead, so that they hide no subject.
    """

    boxes: Sequence[BoxOverlay] = ()
    trajectory: Sequence[Point] = ()
    heatmap: NDArray[np.floating] | None = None
    links: Sequence[tuple[Point, Point]] = ()
    windows: Sequence[BoxXYXY] = ()

    def render_image(self, source_image: LoadedImage, image_size: int | None = None) -> Image.Image:
        """Draw on a copy of `source_image` whose longer side is `image_size`.

        By default the size is unchanged, unless the image is too small for a caption.
        """
        source_size = max(source_image.width, source_image.height)
        default_size = _UPSCALED_IMAGE_SIZE if source_size < _MIN_IMAGE_SIZE else source_size
        scale = (image_size or default_size) / source_size
        size = max(1, round(scale * source_image.width)), max(1, round(scale * source_image.height))
        image = source_image.image.resize(size)
        if self.heatmap is not None:
            image = _apply_heatmap(image, self.heatmap)

        def scale_coordinates(coordinates: Sequence[float] | None) -> Any:
            return coordinates and tuple(scale * value for value in coordinates)

        boxes = [
            replace(
                box_overlay,
                box=scale_coordinates(box_overlay.box),
                point=scale_coordinates(box_overlay.point),
            )
            for box_overlay in self.boxes
        ]
        canvas = _Canvas(image, boxes)
        canvas.draw_windows([*map(scale_coordinates, self.windows)])
        for box_overlay in reversed(boxes):
            canvas.draw_box(box_overlay)
        for link in self.links:
            canvas.draw_polyline([*map(scale_coordinates, link)])
        if not self.windows:
            canvas.draw_trajectory([*map(scale_coordinates, self.trajectory)])
        for box_overlay in boxes:
            canvas.draw_caption(box_overlay)
        return canvas.image


def get_box_center(box: BoxXYXY) -> Point:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def concatenate_horizontally(images: Sequence[Image.Image]) -> Image.Image:
    """Concatenate `images`, which must have equal heights, from left to right."""
    return Image.fromarray(np.hstack([np.asarray(image) for image in images]))


def _apply_heatmap(image: Image.Image, heatmap: NDArray[np.floating]) -> Image.Image:
    minimum, value_range = heatmap.min(), np.ptp(heatmap)
    weights = np.sqrt((heatmap - minimum) / value_range) if value_range else np.ones_like(heatmap)
    brightness = _MIN_BRIGHTNESS + (1 - _MIN_BRIGHTNESS) * weights
    mask = Image.fromarray((255 * brightness).astype(np.uint8))
    mask = mask.resize(image.size, Image.Resampling.BICUBIC)
    return Image.composite(image, Image.new("RGB", image.size), mask)


class _Canvas:
    """Draws annotations. Line width and font size scale with the image, or with dense boxes."""

    def __init__(self, image: Image.Image, boxes: Sequence[BoxOverlay]) -> None:
        box_widths = [
            box_overlay.box[2] - box_overlay.box[0] for box_overlay in boxes if box_overlay.caption
        ]
        self.is_dense = len(box_widths) > _MAX_SPARSE_BOX_COUNT
        reference_size = float(max(image.size))
        if self.is_dense:
            reference_size = min(reference_size, 6 * median(box_widths))
        self.line_width = max(1, round(reference_size / 250))
        self.font_size = max(11, round(reference_size / 32))
        # A very narrow image is padded, so that a caption fits.
        size = max(image.width, 5 * self.font_size), max(image.height, 2 * self.font_size)
        self.image = Image.new("RGB", size, "white")
        self.image.paste(image)
        self.image_draw = ImageDraw.Draw(self.image)
        self.caption_boxes: list[BoxXYXY] = []

    def draw_polyline(self, points: list[Point]) -> None:
        if len(points) > 1:
            self.image_draw.line(points, "black", width=self.line_width + 2)
            self.image_draw.line(points, "white", width=self.line_width)

    def draw_trajectory(self, points: list[Point]) -> None:
        self.draw_polyline(points)
        self._draw_numbers(points)

    def draw_windows(self, windows: list[BoxXYXY]) -> None:
        for x1, y1, x2, y2 in windows:
            self.draw_polyline([(x1, y1), (x2, y1), (x2, y2), (x1, y2), (x1, y1)])
        self._draw_numbers([(x1 + self.font_size, y2 - self.font_size) for x1, _, _, y2 in windows])

    def _draw_numbers(self, points: list[Point]) -> None:
        for number, point in reversed(list(enumerate(points, 1))):
            self.image_draw.circle(point, 0.6 * self.font_size, "white", "black")
            text, font = layout_text(str(number), self.font_size, self.image.width)
            self.image_draw.text(point, text, "black", font, anchor="mm")

    def draw_box(self, box_overlay: BoxOverlay) -> None:
        # Ground truth may have x2 < x1.
        xs, ys = sorted(box_overlay.box[::2]), sorted(box_overlay.box[1::2])
        line_width = self.line_width + bool(box_overlay.caption)
        self.image_draw.rectangle(
            [*zip(xs, ys, strict=True)], outline=box_overlay.color, width=line_width
        )
        if box_overlay.point:
            # The ring is large enough to surround a trajectory number at the same point.
            self.image_draw.circle(
                box_overlay.point, self.font_size, None, box_overlay.color, self.line_width + 2
            )

    def draw_caption(self, box_overlay: BoxOverlay) -> None:
        if not box_overlay.caption:
            return
        padding = self.line_width
        layout = layout_text(box_overlay.caption, self.font_size, self.image.width - 2 * padding)
        width, height = layout.width + 2 * padding, layout.height + 2 * padding
        left = max(0, min(box_overlay.box[0], self.image.width - width))
        top = initial_top = max(0, box_overlay.box[1] - height)
        while self._overlaps_caption((left, top, left + width, top + height)):
            top += height
            if self.is_dense and top + height > box_overlay.box[3]:
                return  # Below its box, the caption would appear to belong to another object.
            if top + height > self.image.height:
                left, top = left + self.font_size, initial_top
        self.caption_boxes.append((left, top, left + width, top + height))
        self.image_draw.rectangle(self.caption_boxes[-1], box_overlay.color)
        position = left + padding, top + height / 2
        self.image_draw.text(position, layout.text, "black", layout.font, anchor="lm")

    def _overlaps_caption(self, box: BoxXYXY) -> bool:
        return any(
            box[0] < x2 and x1 < box[2] and box[1] < y2 and y1 < box[3]
            for x1, y1, x2, y2 in self.caption_boxes
        )
