"""Computing backbone features from image sources. Those of an `ImageFile` are cached."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from foveate.cache.feature_cache import CacheEntry, FeatureCache
from foveate.data.dataset import Dataset
from foveate.data.groups import get_group_indices
from foveate.data.image import FileContents, ImageLoader, ImageSource, LoadedImage, get_source_path
from foveate.data.memory.store import MemoryPath
from foveate.data.parallel import map_in_threads
from foveate.data.resize import ResizeRule
from foveate.engine.device import fork_seeded_rng
from foveate.engine.settings import BackboneSettings, PrecisionSetting
from foveate.errors import FoveateError
from foveate.models.backbone import Backbone, BackboneOutput
from foveate.models.device_memory import stack_on_device
from foveate.models.precision import round_to_float16
from foveate.models.session import create_fork_safe_lock

# Otherwise every decoder thread hashes the weights, and loads or exports the int8 graph.
_NAMESPACE_LOCK = create_fork_safe_lock()


class View(NamedTuple):
    """The input of one backbone pass: an image resized to `size`, and optionally flipped."""

    size: int
    horizontal_flip: bool = False


class ImageFile(NamedTuple):
    """An image file and its SHA-256 `digest`, under which the file's features are cached."""

    path: Path
    digest: str

    def read_verified(self) -> FileContents:
        contents = FileContents.from_file(self.path)
        if contents.digest != self.digest:
            cause = "was modified during this run: its SHA-256 has changed since it was checked"
            remedy = "Run the command again once the images no longer change"
            raise FoveateError(self.path, cause, remedy)
        return contents


def list_image_files(dataset: Dataset) -> list[ImageFile]:
    assert dataset.digests is not None
    return [ImageFile(path, dataset.digests[path]) for path in dataset.paths]


def sample_files(files: Sequence[ImageFile], count: int, seed: int) -> list[ImageFile]:
    with fork_seeded_rng(seed):
        return [files[index] for index in torch.randperm(len(files))[:count].tolist()]


class ResizedImage(NamedTuple):
    """An image's original `width` and `height`, and its resized uint8 pixels [H, W, 3]."""

    width: int
    height: int
    pixels_by_size: dict[int, Tensor]

    @property
    def original_size(self) -> tuple[int, int]:
        return self.width, self.height


@dataclass
class ImageInput:
    """One image of a batch. It is decoded on first use, which cached features make unnecessary."""

    source: ImageSource
    digest: str | None
    decode: Callable[[], ResizedImage]

    @cached_property
    def resized_image(self) -> ResizedImage:
        return self.decode()

    def get_pixels(self, view: View) -> Tensor:
        pixels = self.resized_image.pixels_by_size[view.size]
        return pixels.flip(1) if view.horizontal_flip else pixels


class FeatureExtractor:
    """Decodes and resizes images, and returns their features from a backbone or the cache.

    Args:
        backbones: One backbone for each size in `resize_rules`, or a single shared backbone. Empty
            if the task's network contains its own backbone.
        views: The views that the task uses.
        includes_pixels: Whether a cache entry also holds the resized image, as `pixels`.
    """

    def __init__(
        self,
        image_loader: ImageLoader,
        resize_rules: Mapping[int, ResizeRule],
        backbones: Sequence[Backbone],
        views: Sequence[View],
        includes_pixels: bool = False,
    ) -> None:
        self.image_loader, self.resize_rules, self.views = image_loader, resize_rules, views
        self.backbones, self.includes_pixels = nn.ModuleList(backbones), includes_pixels
        self.cache = FeatureCache()
        self._namespaces: dict[object, str] = {}

    @classmethod
    def from_settings(
        cls,
        settings: BackboneSettings,
        image_loader: ImageLoader,
        device: torch.device,
        is_restoring: bool = False,
    ) -> Self:
        """Return an extractor that resizes images to squares of `settings.sizes`.

        Pass `is_restoring` when loading a saved model, which has the weights of a tuned backbone.
        """
        with fork_seeded_rng(0):
            backbones = {
                size: Backbone(
                    settings.name,
                    image_size=size,
                    tune=settings.tune,
                    pretrained=not (is_restoring and settings.tune),
                    stride=settings.stride or None,
                    require_feature_map=not is_restoring,
                    cpu_bfloat16=False,  # Saved models' thresholds were fitted in float32.
                ).to(device)
                for size in dict.fromkeys(settings.sizes)
            }
        rules = {
            size: ResizeRule("square", backbone.image_size or size, max(backbones))
            for size, backbone in backbones.items()
        }
        extractor = cls(image_loader, rules, list(backbones.values()), list(map(View, backbones)))
        extractor.set_precision(settings.precision)
        return extractor

    def get_backbone(self, size: int | None = None) -> Backbone:
        index = list(self.resize_rules).index(size) if size and len(self.backbones) > 1 else 0
        backbone = self.backbones[index]
        assert isinstance(backbone, Backbone)
        return backbone

    def set_precision(self, precision: PrecisionSetting) -> None:
        for size in self.resize_rules:
            self.get_backbone(size).set_precision(precision)

    def compute_frozen_hashes(self) -> tuple[str, ...]:
        if not self.is_frozen:
            return ()
        backbones = dict.fromkeys(map(self.get_backbone, self.resize_rules))
        return tuple(backbone.compute_weights_hash() for backbone in backbones)

    @property
    def is_frozen(self) -> bool:
        """Whether there is a backbone that is not trained, so that its features can be cached."""
        return bool(self.backbones) and not self.get_backbone().is_trainable

    @property
    def can_quantize(self) -> bool:
        return self.is_frozen and self.get_backbone().can_quantize

    @property
    def batch_size(self) -> int:
        return self.get_backbone().get_batch_size(max(self.resize_rules)) if self.backbones else 1

    def load_image(
        self, source: ImageSource | ImageFile, views: Sequence[View] | None = None
    ) -> ImageInput:
        """Return the input for `source`, decoded unless all of `views` are cached. Thread-safe."""
        views = views or self.views
        rules = {view.size: self.resize_rules[view.size] for view in views}

        def decode_image() -> ResizedImage:
            encoded_image = source.read_verified() if isinstance(source, ImageFile) else source
            min_size = max(rule.decoded_size for rule in rules.values())
            loaded_image = self.image_loader.load(encoded_image, min_size)
            size = loaded_image.width, loaded_image.height
            pixels = {
                key: torch.from_numpy(rule.resize_image(loaded_image.image, size))
                for key, rule in rules.items()
            }
            return ResizedImage(*size, pixels)

        path, digest = source if isinstance(source, ImageFile) else (source, None)
        image = ImageInput(path, digest if self.is_frozen else None, decode_image)
        cache_keys = (self.get_cache_key(image.digest or "", view) for view in views)
        if not (image.digest and all(key in self.cache for key in cache_keys)):
            image.resized_image = decode_image()
        return image

    def load_images(
        self, sources: Iterable[ImageSource | ImageFile], views: Sequence[View] | None = None
    ) -> list[ImageInput]:
        return list(map_in_threads(lambda source: self.load_image(source, views), sources))

    def describe_source(
        self, image: ImageInput
    ) -> tuple[str | None, int, int, Callable[[], LoadedImage]]:
        """Return the fields that every `ImageResult` starts with."""
        width, height, _ = image.resized_image
        load_source = partial(self.image_loader.load, image.source)
        return get_source_path(image.source), width, height, load_source

    def __call__(self, images: Sequence[ImageInput], view: View) -> BackboneOutput:
        """Return the features of `images`, which `view` must resize to one shape."""
        backbone = self.get_backbone(view.size)
        if backbone.is_trainable and torch.is_grad_enabled():
            return backbone(stack_on_device([x.get_pixels(view) for x in images], backbone.device))
        return self.stack_entries(self.extract_features(images, view))

    def stack_entries(self, entries: Sequence[CacheEntry]) -> BackboneOutput:
        columns = ([x[name] for x in entries] for name in ("feature_map", "embedding"))
        device = self.get_backbone().device
        return BackboneOutput(*(stack_on_device(column, device).float() for column in columns))

    def embed_images(self, sources: Sequence[Any]) -> Tensor:
        """Return the embeddings [N, D] of the first view of a few images."""
        return self(self.load_images(sources), self.views[0]).embedding

    def extract_features(self, images: Sequence[ImageInput], view: View) -> list[CacheEntry]:
        """Return each image's float16 `feature_map` and `embedding`. All are on the same device."""
        if not all(image.digest for image in images):
            return self._compute_entries(images, view)
        keys = [self.get_cache_key(image.digest or "", view) for image in images]
        return self.get_cached_entries(
            keys,
            images,
            lambda indices: self._compute_entries([images[i] for i in indices], view),
            lambda index: self.get_backbone_input(images[index], view),
        )

    def get_cached_entries(
        self,
        keys: Sequence[str],
        images: Sequence[ImageInput],
        compute_entries: Callable[[list[int]], list[CacheEntry]],
        get_pixels: Callable[[int], Tensor],
    ) -> list[CacheEntry]:
        """Call `FeatureCache.get_or_compute`, but never store the pixels of an in-memory image."""

        def compute_storable_entries(indices: list[int]) -> list[CacheEntry]:
            entries = compute_entries(indices)
            for index, entry in zip(indices, entries, strict=True):
                if isinstance(images[index].source, MemoryPath):
                    entry.pop("pixels", None)
            return entries

        entries = self.cache.get_or_compute(keys, compute_storable_entries)
        for index, entry in enumerate(entries):
            if self.includes_pixels and "pixels" not in entry:
                entry["pixels"] = get_pixels(index)
        return entries

    def get_backbone_input(self, image: ImageInput, view: View) -> Tensor:
        return image.get_pixels(view)

    def get_cache_key(self, digest: str, view: View) -> str:
        namespace_key = view, self.image_loader, self.get_backbone(view.size).precision
        with _NAMESPACE_LOCK:
            if namespace_key not in self._namespaces:
                description = self.get_backbone(view.size).get_output_signature() | view._asdict()
                description |= {"loader": asdict(self.image_loader)}
                description |= {"resize": asdict(self.resize_rules[view.size])}
                self._namespaces[namespace_key] = self.cache.hash_description(description)
        return self.cache.get_key(self._namespaces[namespace_key], digest)

    def _compute_entries(self, images: Iterable[ImageInput], view: View) -> list[CacheEntry]:
        return self.encode_pixels([self.get_backbone_input(x, view) for x in images], view)

    @torch.no_grad()
    def encode_pixels(self, pixels: Sequence[Tensor], view: View) -> list[CacheEntry]:
        """Run the backbone, and round to float16 so that results do not depend on caching."""
        entries: list[CacheEntry] = [{"pixels": x} if self.includes_pixels else {} for x in pixels]
        for batch in batch_by_shape(pixels, self.batch_size) if self.backbones else ():
            backbone = self.get_backbone(view.size)
            output = backbone(stack_on_device([pixels[i] for i in batch], backbone.device))
            features = map(round_to_float16, (output.feature_map, output.embedding))
            for index, feature_map, embedding in zip(batch, *features, strict=True):
                entries[index] |= {"feature_map": feature_map, "embedding": embedding}
        return entries


def batch_by_shape(tensors: Sequence[Tensor], batch_size: int) -> list[tuple[int, ...]]:
    """Return batches of indices into `tensors`. The tensors of a batch have the same shape."""
    groups = get_group_indices([tensor.shape for tensor in tensors])
    return [batch for indices in groups for batch in batched(indices, batch_size)]
