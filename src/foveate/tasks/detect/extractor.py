"""The detector's feature extractors: of whole images, or of a glance and its windows."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from foveate.cache.feature_cache import CacheEntry
from foveate.data.image import ImageLoader
from foveate.data.resize import SIZE_DIVISOR, ResizeRule
from foveate.engine.device import fork_seeded_rng
from foveate.engine.feature_extractor import FeatureExtractor, ImageInput, View
from foveate.models.backbone import Backbone
from foveate.models.detector.windows import WindowGrid, WindowLayout
from foveate.models.multi_layer import GRID_STRIDE
from foveate.tasks.detect.settings import DetectSettings

_MAX_BATCH_PIXEL_COUNT = 100_000_000


class GlanceExtractor(FeatureExtractor):
    """An extractor whose one view is the glance, of about `glance_size`² pixels."""

    def __init__(
        self, image_loader: ImageLoader, backbone: Backbone, layout: WindowLayout, glance_size: int
    ) -> None:
        self.layout, self.glance_size, size = layout, glance_size, layout.reduction * glance_size
        self.resize_rule = ResizeRule("area", size, size, layout.reduction * SIZE_DIVISOR)
        rules, views = {size: self.resize_rule}, [View(size)]
        super().__init__(image_loader, rules, [backbone], views, includes_pixels=True)

    @property
    def batch_size(self) -> int:
        """It also bounds memory, since every image of a batch holds its source pixels."""
        max_count = max(1, _MAX_BATCH_PIXEL_COUNT // self.resize_rule.size**2)
        return min(self.get_backbone().get_batch_size(self.glance_size), max_count)

    def make_grid(self, width: int, height: int) -> WindowGrid:
        """Return the windows of an image whose original size is `width` x `height`."""
        stride = self.layout.reduction * GRID_STRIDE
        width, height = self.resize_rule.compute_output_size(width, height)
        return self.layout.make_grid(height // stride, width // stride)

    def extract_windows(self, images: Sequence[ImageInput], windows: Tensor) -> list[CacheEntry]:
        """Return the pixels and features of `windows` [N, 4], one from each of `images`."""
        view, windows = self.views[0], windows.cpu()

        def crop_window(row: int) -> Tensor:
            return self.layout.crop_window(images[row].get_pixels(view), windows[row])

        def compute_entries(rows: Iterable[int]) -> list[CacheEntry]:
            return self.encode_pixels(list(map(crop_window, rows)), view)

        if not all(image.digest for image in images):
            return compute_entries(range(len(images)))
        keys = [
            self.get_cache_key("-".join(map(str, [image.digest, *window])), view)
            for image, window in zip(images, windows.long().tolist(), strict=True)
        ]
        return self.get_cached_entries(keys, images, compute_entries, crop_window)

    def get_backbone_input(self, image: ImageInput, view: View) -> Tensor:
        return self.layout.create_glance(image.get_pixels(view))


def create_extractor(
    settings: DetectSettings, image_loader: ImageLoader, device: torch.device
) -> FeatureExtractor:
    """Return the extractor. Prediction uses its first view. For c5 and fpn it has no backbone."""
    size, augmentation = settings.backbone.sizes[0], settings.augmentation
    views, is_frozen = [View(size)], settings.backbone.neck == "detail"
    name, stride = settings.backbone.name, settings.backbone.patch_stride
    with fork_seeded_rng(0):
        backbones = [Backbone(name, multi_layer=True, patch_stride=stride)] if is_frozen else []
    for backbone in backbones:
        backbone.to(device).set_precision(settings.backbone.precision)
    if layout := settings.glimpses.get_layout():
        return GlanceExtractor(image_loader, backbones[0], layout, size)
    if augmentation.second_view:
        views.append(View(round(augmentation.second_view_scale * size), augmentation.mirror))
    rules = {x.size: ResizeRule("area" if is_frozen else "short side", x.size, size) for x in views}
    return FeatureExtractor(image_loader, rules, backbones, views, includes_pixels=True)
