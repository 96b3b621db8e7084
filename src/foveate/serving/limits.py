"""The limits on requests, which bound a server's memory."""

import math
from dataclasses import dataclass
from typing import BinaryIO

from foveate.errors import FoveateError


class RequestTooLargeError(FoveateError):
    """A request exceeds one of the `RequestLimits`."""


@dataclass(frozen=True)
class RequestLimits:
    """The limits of `serve` and `app`.

    Attributes:
        max_megabytes: The size of a request's body.
        max_megapixels: The size of an image, as its header declares it.
        max_queue: The number of requests that are uploading, waiting or running.
    """

    max_megabytes: float = 100
    max_megapixels: float = 120
    max_queue: int = 128

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                flag = f"--{name.replace('_', '-')} {value}"
                raise FoveateError(flag, "out of range", "Pass a positive number")

    @property
    def max_byte_count(self) -> int:
        return round(self.max_megabytes * 1e6)

    @property
    def max_pixel_count(self) -> int:
        return round(self.max_megapixels * 1e6)

    def check_image(self, file: BinaryIO) -> int:
        """Return the pixel count of an image `file` that is within the limit, without decoding."""
        from foveate.data.image_io.decoding import read_pixel_count  # --help imports this module.

        if (pixel_count := read_pixel_count(file)) > self.max_pixel_count:
            cause = f"has more than {self.max_megapixels:g} megapixels, the server's limit"
            raise RequestTooLargeError("image", cause, "Downscale it, or raise --max-megapixels")
        return pixel_count
