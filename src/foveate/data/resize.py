"""Resizing a decoded image to a network's input size. An exported model stores its rule."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIZE_DIVISOR = 32


@dataclass(frozen=True)
class ResizeRule:
    """A resize method and its target size.

    Attributes:
        rule: `square` resizes to `size` x `size` without cropping, which could lose the subject.
            `area` keeps the aspect ratio, with about `size`² pixels.
            `short side` is the same with a shorter side of `size`, and a longer side of at most
            5/3 `size`. `reduce` downscales by the largest integer that leaves no side below `size`.
        decoded_size: The `min_size` for `ImageLoader.load`. A downscaled JPEG decodes faster.
        divisor: `area` and `short side` round each side to a multiple of this.
    """

    rule: Literal["square", "area", "short side", "reduce"]
    size: int
    decoded_size: int
    divisor: int = SIZE_DIVISOR

    def resize_image(
        self, image: Image.Image, original_size: tuple[int, int] | None = None
    ) -> NDArray[np.uint8]:
        """Return [height, width, 3]. Pass `original_size` if `image` was decoded downscaled."""
        if self.rule == "reduce":
            return np.array(image.reduce(max(1, min(image.size) // self.size)))
        output_size = self.compute_output_size(*original_size or image.size)
        return np.array(image.resize(output_size, Image.Resampling.BICUBIC))

    def compute_output_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the (width, height) that any rule but `reduce` resizes to."""
        if self.rule == "square":
            return self.size, self.size
        scale = self.size / math.sqrt(width * height)
        if self.rule == "short side":
            scale = min(self.size / min(width, height), 5 / 3 * self.size / max(width, height))
        multiples = (max(1, round(length * scale / self.divisor)) for length in (width, height))
        return self.divisor * next(multiples), self.divisor * next(multiples)
