"""From images and boxes to the attention's input: pixels, or a glance from the feature cache."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from threading import Lock
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from foveate.cache.feature_cache import CacheEntry
from foveate.data.dataset import BoxXYXY
from foveate.data.image import ImageLoader, ImageSource
from foveate.data.resize import ResizeRule
from foveate.engine.feature_extractor import (
    FeatureExtractor,
    ImageFile,
    ImageInput,
    ResizedImage,
    View,
)
from foveate.engine.predictor import Predictor
from foveate.models.classifier import ClassifierNetwork
from foveate.models.glimpse import GlimpseLayout, WindowEncoder
from foveate.nn import Glance, SecondLook
from foveate.nn.halves import Images
from foveate.nn.second_look import select_rows
from foveate.tasks.classify.examples import Example
from foveate.tasks.classify.settings import ClassifySettings
from foveate.tasks.glimpses.extractor import WindowExtractor

type ExampleReader = Callable[[Example], Image.Image]

_BLANK_COLORS = (0, 0, 0), (255, 255, 255), (128, 128, 128), (200, 60, 60), (60, 140, 200)
_NOISE_IMAGES = (32, 3), (48, 1), (64, 3), (128, 3), (160, 1), (256, 3), (320, 1)  # Size, channels.


class _Embeddings(NamedTuple):
    values: Tensor


class StepEmbeddings(NamedTuple):
    """The `embeddings` [N, T + 1, D] and `windows` [N, T, 4] of a `Rollout`."""

    embeddings: Tensor
    windows: Tensor


class ClassifierExtractor(FeatureExtractor):
    """Runs `network`'s attention on examples. No cached entry depends on the policy's weights."""

    def __init__(
        self, network: ClassifierNetwork, settings: ClassifySettings, image_loader: ImageLoader
    ) -> None:
        self.network, self.settings, [self.size] = network, settings, settings.backbone.sizes
        self.uses_windows = settings.attention.acts == "window"
        source_size = settings.attention.source_scale * self.size
        self.resize_rule = ResizeRule("reduce", source_size, source_size)
        if not self.uses_windows:
            self.resize_rule = ResizeRule("square", self.size, source_size)
        backbones = [network.backbone.backbone]
        super().__init__(image_loader, {self.size: self.resize_rule}, backbones, [View(self.size)])

    @property
    def is_frozen(self) -> bool:
        return self.uses_windows and super().is_frozen

    @property
    def can_quantize(self) -> bool:
        return self.network.backbone.can_quantize

    @property
    def batch_size(self) -> int:
        """Twice the backbone's batch size, to amortize the policy's overhead on cached features."""
        return 2 * super().batch_size

    def compute_frozen_hashes(self) -> tuple[str, ...]:
        return self.network.backbone.weights_hashes

    def create_reader(self) -> ExampleReader:
        """Return a thread-safe function that decodes a file once for consecutive boxes."""

        @lru_cache(4)
        def open_file(file: ImageFile, min_size: int | None) -> Callable[[], Image.Image]:
            return memoize_locked(
                lambda: self.image_loader.load(file.read_verified(), min_size).image
            )

        def read_example(example: Example) -> Image.Image:
            file, box = ImageFile(example.path, example.file_digest), example.box
            image = open_file(file, None if box else self.resize_rule.decoded_size)()
            return crop_box(image, box, self.settings.box_margin) if box else image

        return read_example

    def resize_image(self, image: Image.Image) -> ResizedImage:
        pixels = torch.from_numpy(self.resize_rule.resize_image(image))
        return ResizedImage(*image.size, {self.size: pixels})

    def load_image(
        self, source: ImageSource | ImageFile, views: Sequence[View] | None = None
    ) -> ImageInput:
        if not isinstance(source, ImageFile):
            return super().load_image(source, views)
        example = Example(source.path, None, "", source.path, source.digest)
        return self.load_example(self.create_reader(), example)

    def load_example(self, read_example: ExampleReader, example: Example) -> ImageInput:
        """Decode `example` now, unless its glance is cached."""
        margin = f"-margin{self.settings.box_margin}" if example.box else ""
        digest = example.digest + margin if self.is_frozen else None
        image = ImageInput(example.path, digest, lambda: self.resize_image(read_example(example)))
        if not (digest and self._get_cache_key(image) in self.cache):
            image.resized_image = image.decode()
        return image

    def get_pixels(self, images: Sequence[ImageInput]) -> list[Tensor]:
        return [image.resized_image.pixels_by_size[self.size].permute(2, 0, 1) for image in images]

    def prepare_batch(self, images: Sequence[ImageInput]) -> Images | Glance | WindowEncoder:
        return self._load_glance(images) if images[0].digest else self.get_pixels(images)

    def create_predictor[Output: tuple[Tensor, ...]](
        self, forward: Callable[[Any], Output], load_image: Callable[[Any], Any] | None = None
    ) -> Predictor[Output]:
        """Return a predictor that calls `forward` on the output of `prepare_batch`.

        The default `load_image` takes an `Example`.
        """
        load_image = load_image or partial(self.load_example, self.create_reader())
        return Predictor(load_image, lambda x: forward(self.prepare_batch(x)), self.batch_size)

    def embed_examples(
        self,
        examples: Sequence[Example],
        deadline: float = math.inf,
        min_count: int = 0,
        embed_batch: Callable[[Any], Tensor] | None = None,
    ) -> Tensor:
        """Return embeddings [N, D], by default those after the last attention step.

        See `Predictor.compute_outputs` for `deadline` and `min_count`.
        """
        embed = embed_batch or self.network.attention
        predictor = self.create_predictor(lambda batch: _Embeddings(embed(batch)))
        output = predictor.compute_outputs(examples, "Embedding", deadline, min_count)
        return output.values.to(self.network.device)

    def embed_steps(self, examples: Sequence[Example]) -> Tensor:
        """Return the embeddings before attention and after each step, [N, T + 1, D]."""
        return self.compute_steps(examples).embeddings.to(self.network.device)

    def compute_steps(self, examples: Sequence[Example]) -> StepEmbeddings:
        def run_steps(batch: Any) -> StepEmbeddings:
            rollout = self.network.attention.rollout(batch)
            return StepEmbeddings(rollout.embeddings, rollout.windows)

        return self.create_predictor(run_steps).compute_outputs(examples, "Embedding")

    def embed_images(self, sources: Sequence[Any]) -> Tensor:
        """Return the glance embeddings [N, D] of the examples `sources`. Requires `is_frozen`."""
        return self.embed_examples(sources, embed_batch=lambda glance: glance.embeddings)

    @torch.no_grad()
    def embed_outliers(self) -> Tensor:
        """Return unit embeddings [K, D] of noise and blank images, on the CPU."""
        from torchvision.transforms.v2.functional import resize

        generator, attention = torch.Generator().manual_seed(0), self.network.attention
        colors = torch.tensor(_BLANK_COLORS, dtype=torch.uint8)
        images = [color.view(3, 1, 1).repeat(1, self.size, self.size) for color in colors]
        for size, channels in _NOISE_IMAGES:
            shape = channels, size, size
            noise = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
            noise = noise.repeat(3 // channels, 1, 1)
            images.append(noise if self.uses_windows else resize(noise, [self.size] * 2))
        digest = hashlib.sha256(self.settings.attention.model_dump_json().encode())
        digest.update(f"{self.network.glimpse_layout}{self.settings.policy.kind}".encode())
        for tensor in (*images, *attention.policy.state_dict().values()):
            digest.update(tensor.cpu().numpy().tobytes())
        key = self.get_cache_key(digest.hexdigest(), self.views[0])
        [entry] = self.cache.get_or_compute([key], lambda _: [{"embeddings": attention(images)}])
        return functional.normalize(entry["embeddings"])

    def _load_glance(self, images: Sequence[ImageInput]) -> Glance:
        policy, backbone = self.network.attention.policy, self.network.backbone
        assert isinstance(policy, SecondLook)

        def load_cached_outputs(
            keys: list[str], encode: Callable[..., Sequence[Tensor]]
        ) -> list[Tensor]:
            def compute_entries(rows: list[int]) -> list[CacheEntry]:
                outputs = encode(self.get_pixels([images[row] for row in rows]), rows)
                outputs_by_image = zip(*(output.cpu() for output in outputs), strict=True)
                return [{str(i): x for i, x in enumerate(tensors)} for tensors in outputs_by_image]

            entries, device = self.cache.get_or_compute(keys, compute_entries), self.network.device
            return [torch.stack([x[i] for x in entries]).to(device) for i in sorted(entries[0])]

        def embed_window_indices(window_indices: Tensor) -> Tensor:
            selected_windows = select_rows(windows, window_indices)
            # In a small image all windows cover the whole image, so they share one cache entry.
            window_indices = window_indices * (selected_windows != windows[:, 0]).any(1)
            keys = list(map(self._get_cache_key, images, window_indices.tolist()))
            return load_cached_outputs(
                keys, lambda x, i: [policy.embed_windows(backbone, x, selected_windows[i])]
            )[0]

        embeddings, saliency, image_sizes = load_cached_outputs(
            list(map(self._get_cache_key, images)), lambda x, _: policy.encode_glance(backbone, x)
        )
        windows = policy.windows(saliency, image_sizes)
        return Glance(embeddings, saliency, windows, embed_window_indices)

    def _get_cache_key(self, image: ImageInput, window_index: int | None = None) -> str:
        """Return the cache key of a window, or by default of the glance."""
        attention = self.settings.attention
        windows = [f"fixed{attention.fixed_window}", *(f"radius{x}" for x in attention.reaches)]
        name = "glance" if window_index is None else windows[window_index]
        return self.get_cache_key(f"{image.digest}-{attention.glance_size}-{name}", self.views[0])


class _GlimpseExtractor(ClassifierExtractor):
    """The extractor for `GlimpseAttention`, which shares its cache entries with taggers."""

    def __init__(
        self,
        network: ClassifierNetwork,
        settings: ClassifySettings,
        image_loader: ImageLoader,
        layout: GlimpseLayout,
    ) -> None:
        super().__init__(network, settings, image_loader)
        self.window_extractor = WindowExtractor(image_loader, network.backbone.backbone, layout)
        self.size, self.resize_rule = layout.source_size, self.window_extractor.resize_rule
        self.resize_rules, self.views = (
            self.window_extractor.resize_rules,
            self.window_extractor.views,
        )

    @property
    def batch_size(self) -> int:
        return 2 * self.window_extractor.batch_size

    def prepare_batch(self, images: Sequence[ImageInput]) -> WindowEncoder:
        self.window_extractor.cache = self.cache
        return self.window_extractor.create_encoder(images)

    def get_cache_key(self, digest: str, view: View) -> str:
        return self.window_extractor.get_cache_key(digest, view)

    def _get_cache_key(self, image: ImageInput, window_index: int | None = None) -> str:
        return self.get_cache_key(image.digest or "", self.views[0])


def create_extractor(
    network: ClassifierNetwork, settings: ClassifySettings, image_loader: ImageLoader
) -> ClassifierExtractor:
    if layout := network.glimpse_layout:
        return _GlimpseExtractor(network, settings, image_loader, layout)
    return ClassifierExtractor(network, settings, image_loader)


def crop_box(image: Image.Image, box: BoxXYXY, margin: float) -> Image.Image:
    """Return the crop of `box`, at least 1 x 1, with `margin` times its size added per side."""
    (x1, y1, x2, y2), (width, height) = box, image.size
    dx, dy = margin * (x2 - x1), margin * (y2 - y1)
    left = min(max(math.floor(x1 - dx), 0), width - 1)
    top = min(max(math.floor(y1 - dy), 0), height - 1)
    right, bottom = min(math.ceil(x2 + dx), width), min(math.ceil(y2 + dy), height)
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def memoize_locked[Value](compute: Callable[[], Value]) -> Callable[[], Value]:
    """Like `functools.cache`, but concurrent callers wait for the first one's result."""
    lock, compute_once = Lock(), cache(compute)

    def get_value() -> Value:
        with lock:
            return compute_once()

    return get_value
