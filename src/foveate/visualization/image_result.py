"""The base class of every task's result, which can be drawn, and displayed in a notebook."""

import base64
import html
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from foveate.data.image import ImageLoader, LoadedImage
from foveate.data.prelabel import LabelKind, PredictedLabel, Prelabel
from foveate.data.video.frames import VideoFrame, VideoReader, format_frame_position
from foveate.errors import FoveateError, import_extra
from foveate.visualization.overlay import Overlay

_NOTEBOOK_IMAGE_SIZE = 900


@dataclass(frozen=True)
class ImageResult(ABC):
    """A model's prediction for one image. `image` is its path, or that of its video.

    Attributes:
        frame_index: For a video frame, its index among all of the video's frames.
        timestamp: For a video frame, the seconds since the first frame.
    """

    image: str | None
    width: int
    height: int
    load_image: Callable[[], LoadedImage] = field(repr=False, compare=False)
    frame_index: int | None = field(default=None, kw_only=True)
    timestamp: float | None = field(default=None, kw_only=True)

    def to_json(self) -> dict[str, Any]:
        position = format_frame_position(self.frame_index, self.timestamp)
        return {"image": self.image, **position, "width": self.width, "height": self.height}

    def to_prelabel(self) -> Prelabel:
        """Return the accepted labels, in the form that `write_prelabels` writes."""
        raise FoveateError(type(self).__name__, "has no labels", "Implement to_prelabel")

    def to_supervision(self) -> Any:
        """Return the accepted labels as `supervision.Detections`. A tag's box is its evidence."""
        supervision, prelabel = import_extra("supervision", "supervision"), self.to_prelabel()
        labels = prelabel.labels
        return supervision.Detections(
            xyxy=np.array([label.box for label in labels], np.float32).reshape(-1, 4),
            confidence=np.array([label.score for label in labels], np.float32),
            class_id=np.array([prelabel.classes.index(label.name) for label in labels], int),
            data={"class_name": np.array([label.name for label in labels], str)},
        )

    @abstractmethod
    def summary(self) -> str:
        """Return the prediction as one line of text."""

    @abstractmethod
    def create_overlay(self) -> Overlay:
        """Return the overlay of the whole prediction."""

    def rank_classes(self) -> list[tuple[str, float]]:
        """Return the image-level (class, score) pairs, if there are any, by descending score."""
        return sorted(getattr(self, "scores", {}).items(), key=lambda item: -item[1])

    def create_detail_overlays(self) -> dict[str, Overlay]:
        """Return an overlay for each part of the prediction, such as a glimpse, by title."""
        return {}

    def draw(self) -> Image.Image:
        """Return the EXIF-oriented image, annotated with the prediction and attention."""
        return self.create_overlay().render_image(self.load_image())

    def _create_prelabel(
        self, kind: LabelKind, classes: Iterable[str], labels: Iterable[PredictedLabel]
    ) -> Prelabel:
        size = self.width, self.height
        return Prelabel(self.image, *size, kind, tuple(classes), tuple(labels), self.frame_index)

    def _repr_html_(self) -> str:
        source_image, annotated_image = self.load_image(), self.draw()
        is_too_large = max(source_image.width, source_image.height) > _NOTEBOOK_IMAGE_SIZE
        if is_too_large and annotated_image.size == source_image.image.size:
            # Downscaling `annotated_image` would shrink its captions.
            annotated_image = self.create_overlay().render_image(source_image, _NOTEBOOK_IMAGE_SIZE)
        annotated_image.thumbnail((_NOTEBOOK_IMAGE_SIZE, _NOTEBOOK_IMAGE_SIZE))
        url, caption = encode_data_url(annotated_image), html.escape(self.summary())
        return f'<figure><img src="{url}"><figcaption>{caption}</figcaption></figure>'


def attach_frame[Result](result: Result, source: object) -> Result:
    """Give the result of a video frame its position. It then holds no pixels, and decodes again."""
    if not isinstance(source, VideoFrame) or not isinstance(result, ImageResult):
        return result
    assert source.index is not None
    load_image = partial(_load_frame, source.video, source.index)
    index, timestamp = source.index, source.timestamp
    return replace(result, load_image=load_image, frame_index=index, timestamp=timestamp)


def _load_frame(video: VideoReader, index: int) -> LoadedImage:
    return ImageLoader().load(video.read_frame(index))


def encode_data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
