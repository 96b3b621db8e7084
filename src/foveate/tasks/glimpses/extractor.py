"""Encoding the glances and windows of images, through the feature cache."""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched

import torch
from torch import Tensor

from foveate.cache.feature_cache import CacheEntry
from foveate.data.image import ImageLoader
from foveate.data.parallel import map_in_threads
from foveate.data.resize import ResizeRule
from foveate.engine.feature_extractor import FeatureExtractor, ImageInput, View
from foveate.engine.predictor import Predictor
from foveate.models.backbone import Backbone, BackboneOutput
from foveate.models.glimpse import GlimpseLayout, WindowEncoder


class WindowExtractor(FeatureExtractor):
    """An extractor whose one view is the glance, and which also encodes windows.

    A JPEG is decoded once, at the lowest resolution that the finest scale of `layout` needs.
    """

    def __init__(self, image_loader: ImageLoader, backbone: Backbone, layout: GlimpseLayout):
        self.layout, size = layout, layout.source_size
        self.resize_rule = ResizeRule("reduce", size, size)
        super().__init__(image_loader, {size: self.resize_rule}, [backbone], [View(size)])

    @property
    def batch_size(self) -> int:
        return self.get_backbone().get_batch_size(self.layout.glimpse_size)

    def create_predictor[Output: tuple[Tensor, ...]](
        self, forward: Callable[[Sequence[ImageInput]], Output]
    ) -> Predictor[Output]:
        """Its batches are larger than the backbone's, since images drop out of the later steps."""
        return Predictor(self.load_image, forward, 2 * self.batch_size)

    def create_encoder(self, images: Sequence[ImageInput]) -> WindowEncoder:
        def encode_batch(windows: Tensor | None, is_active: Tensor | None) -> BackboneOutput:
            if windows is None or is_active is None:
                return self(images, self.views[0])
            rows = is_active.nonzero()[:, 0]
            output = self.encode_windows([images[row] for row in rows.tolist()], windows[rows])
            positions = (is_active.cumsum(0) - 1).clamp(min=0)
            return BackboneOutput(output.feature_map[positions], output.embedding[positions])

        return encode_batch

    def encode_windows(self, images: Sequence[ImageInput], windows: Tensor) -> BackboneOutput:
        """Return the features of `windows` [N, 4], one from each of `images`."""
        windows = windows.cpu()

        def compute_entries(rows: list[int]) -> list[CacheEntry]:
            return self._encode_batches([images[row] for row in rows], windows[rows])

        if not all(image.digest for image in images):
            return self.stack_entries(self._encode_batches(images, windows))
        keys = [
            self._get_key(f"{image.digest}-{self.layout.glimpse_size}", window)
            for image, window in zip(images, windows.tolist(), strict=True)
        ]
        return self.stack_entries(self.cache.get_or_compute(keys, compute_entries))

    def get_cache_key(self, digest: str, view: View) -> str:
        return self._get_key(digest, self.layout.glance_size)

    def _get_key(self, digest: str, values: Iterable[float]) -> str:
        name = "-".join([digest, *(f"{value:g}" for value in values)])
        return super().get_cache_key(name, self.views[0])

    def _compute_entries(self, images: Iterable[ImageInput], view: View) -> list[CacheEntry]:
        return self._encode_batches(list(images), None)

    @torch.no_grad()
    def _encode_batches(
        self, images: Sequence[ImageInput], windows: Tensor | None
    ) -> list[CacheEntry]:
        # An image whose glance was cached has not been decoded yet.
        if pending_images := {id(x): x for x in images if "resized_image" not in vars(x)}:
            list(map_in_threads(lambda image: image.resized_image, pending_images.values()))
        entries = []
        for rows in map(list, batched(range(len(images)), self.batch_size)):
            pixels = [images[row].get_pixels(self.views[0]) for row in rows]
            batch_windows = None if windows is None else windows[rows]
            output = self.layout.encode_pixels(self.get_backbone(), pixels, batch_windows)
            pairs = zip(output.feature_map.half(), output.embedding.half(), strict=True)
            entries += [{"feature_map": x, "embedding": embedding} for x, embedding in pairs]
        return entries
