"""Arrays and tensors as images: their layout, channel order and value range."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from foveate.errors import FoveateError, UnreadableImageError

Layout = Literal["hw", "hwc", "chw", "nhw", "nhwc", "nchw"]
ChannelOrder = Literal["rgb", "bgr"]

COLOR_CHANNEL_COUNTS = (1, 3, 4)
"""The channel counts of grayscale, RGB and RGBA."""
_MAX_INFERRED_BAND_COUNT = 16
"""A longer last axis could be the width of a grayscale batch."""


@dataclass(frozen=True, eq=False)
class ImageArray:
    """An image or a batch as an `array` or tensor, with what its shape and dtype do not declare.

    Attributes:
        layout: The order of the axes. By default it is inferred, if the shape allows only one.
        channel_order: "bgr" for the BGR and BGRA arrays of OpenCV.
        value_range: The values of black and white, or "native" for measurements that are scaled
            like a high-bit-depth file. By default it is inferred, if it is 0..1 or 0..255.
    """

    array: Any
    _: KW_ONLY
    layout: Layout | None = None
    channel_order: ChannelOrder = "rgb"
    value_range: tuple[float, float] | Literal["native"] | None = None
    _batch_maximum: float = field(default=-np.inf, repr=False)

    def __post_init__(self) -> None:
        if not is_array(self.array):
            remedy = "Pass a NumPy array or a tensor to ImageArray"
            raise FoveateError(type(self.array).__name__, "not an array of numbers", remedy)
        layouts = _list_layouts(self.array.ndim)
        if self.layout is not None and self.layout not in layouts:
            remedy = f"Pass one of {', '.join(layouts or get_args(Layout))}"
            raise FoveateError(str(self), f"cannot have layout={self.layout!r}", remedy)
        if self.channel_order not in get_args(ChannelOrder):
            subject = f"channel_order={self.channel_order!r}"
            raise FoveateError(subject, "not a channel order", "Pass 'rgb' or 'bgr'")
        match self.value_range:
            case None | "native":
                pass
            case (black, white) if -np.inf < black < white < np.inf:
                pass
            case _:
                remedy = "Pass the values of black and white, such as (-1, 1), or 'native'"
                raise FoveateError(f"value_range={self.value_range!r}", "not a range", remedy)

    @classmethod
    def from_array(cls, array: Any) -> Self:
        return array if isinstance(array, cls) else cls(array)

    def __str__(self) -> str:
        return describe_array(self.array)

    @property
    def is_batch(self) -> bool:
        return "n" in self.layout if self.layout else self.array.ndim == 4

    def copy_images(self) -> Iterator[Self]:
        """Yield a NumPy copy of the image, or of each image of a batch."""
        if not self.is_batch:
            yield replace(self, array=to_numpy(self.array).copy())
            return
        layout: Any = self._infer_layout().removeprefix("n")
        maximum = -np.inf
        if self.value_range is None and "float" in str(self.array.dtype):
            # A dark image of a 0..255 batch can be within 0..1.
            maximum = max((to_numpy(x).max(initial=-np.inf) for x in self.array), default=maximum)
        for image in self.array:
            yield replace(self, array=to_numpy(image).copy(), layout=layout, _batch_maximum=maximum)

    def to_channels_last(self) -> NDArray[Any]:
        """Return the values of a single image as [height, width, channels], in RGB order."""
        array = to_numpy(self.array)
        if self.is_batch or array.ndim not in (2, 3) or not array.size:
            remedy = "Pass [height, width], [height, width, channels] or [channels, height, width]"
            raise UnreadableImageError(str(self), "not an image", remedy)
        if array.dtype.kind not in "biuf":
            raise UnreadableImageError(str(self), "not an image", "Pass integers or floats")
        array = np.moveaxis(array, 0, 2) if self._infer_layout() == "chw" else np.atleast_3d(array)
        if self.channel_order == "bgr" and array.shape[2] >= 3:
            return array[..., [2, 1, 0, *range(3, array.shape[2])]]
        return array

    def scale_values(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return `values` [height, width, channels] as uint8, or unchanged if they are native."""
        value_range = self.value_range or self._infer_value_range(values)
        if value_range == "native":
            return values
        black, white = value_range
        scaled = (values.astype(np.result_type(values, np.float32)) - black) * 255 / (white - black)
        return np.nan_to_num(scaled, copy=False).clip(0, 255).round().astype(np.uint8)

    def _infer_layout(self) -> Layout:
        if self.layout or self.array.ndim == 2:
            return self.layout or "hw"
        first, middle, last = self.array.shape[-3:]
        is_channels_first = first in COLOR_CHANNEL_COUNTS
        is_multiband = last <= _MAX_INFERRED_BAND_COUNT and last < min(first, middle)
        if is_channels_first == (last <= max(COLOR_CHANNEL_COUNTS) or is_multiband):
            layouts = " or ".join(map(repr, _list_layouts(self.array.ndim)))
            remedy = f"Pass foveate.ImageArray(array, layout=...) with {layouts}"
            raise FoveateError(str(self), "its layout is ambiguous", remedy)
        if self.is_batch:
            return "nchw" if is_channels_first else "nhwc"
        return "chw" if is_channels_first else "hwc"

    def _infer_value_range(self, values: NDArray[Any]) -> tuple[float, float] | Literal["native"]:
        if values.dtype == bool:
            return 0, 1
        is_float = values.dtype.kind == "f"
        # Sensors and image files have 8-bit and 16-bit integers. Wider ones come from arithmetic.
        if values.shape[2] not in COLOR_CHANNEL_COUNTS or (not is_float and values.itemsize <= 2):
            return "native"
        minimum, maximum = values.min(), max(values.max(), self._batch_maximum)
        if is_float and minimum >= 0 and maximum <= 1:
            return 0, 1
        if minimum >= 0 and maximum <= 255 and (values == values.round()).all():
            return 0, 255
        raise FoveateError(
            str(self),
            f"its value range is ambiguous: {minimum:g} to {maximum:g} is neither within 0..1 nor "
            "whole numbers within 0..255",
            "Undo any normalization, or declare black and white, as in foveate.ImageArray(array, "
            "value_range=(0, 255)). For measurements, declare value_range='native'",
        )


def _list_layouts(axis_count: int) -> list[Layout]:
    return [layout for layout in get_args(Layout) if len(layout) == axis_count]


def is_array(value: Any) -> bool:
    """Return whether `value` is an array or a tensor, and not a table or an array of objects."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OUST"
    is_table = hasattr(value, "columns") or hasattr(value, "to_list")
    return hasattr(value, "__array__") and hasattr(value, "ndim") and not is_table


def to_numpy(array: Any) -> NDArray[Any]:
    """Convert an array or a tensor, which may be on a GPU or require gradients."""
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        if "bfloat16" in str(array.dtype):  # NumPy has no such dtype.
            array = array.float()
    return np.asarray(array)


def describe_array(array: Any) -> str:
    return f"array of shape {tuple(array.shape)} and dtype {array.dtype}"
