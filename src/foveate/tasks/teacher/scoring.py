"""Scoring images against class names, through the feature cache."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foveate.cache.feature_cache import CacheEntry
from foveate.data.image import ImageLoader
from foveate.data.image_scan import MIN_IMAGE_COUNT
from foveate.data.resize import ResizeRule
from foveate.engine.feature_extractor import FeatureExtractor, ImageFile, ImageInput, View
from foveate.engine.predictor import Predictor
from foveate.models.image_text import ImageTextModel
from foveate.tasks.teacher.rule import LabelingRule
from foveate.tasks.teacher.settings import TeacherSettings

_BATCH_SIZE = 16


class TeacherOutput(NamedTuple):
    """The zero-shot `logits` [N, C], and the unit `embeddings` [N, D] of the whole images."""

    logits: Tensor
    embeddings: Tensor


class TeacherExtractor(FeatureExtractor):
    """An extractor whose entries are the teacher's `embeddings` of an image and its regions."""

    def __init__(
        self, settings: TeacherSettings, image_loader: ImageLoader, device: torch.device
    ) -> None:
        self.settings, self.model = settings, ImageTextModel(settings.name, device)
        size = self.model.image_size
        super().__init__(image_loader, {size: ResizeRule("square", size, size)}, [], [View(size)])
        self._signature = self.model.get_output_signature()
        regions = settings.region_grid_size, settings.region_size
        description = self._signature | {"loader": asdict(image_loader), "regions": regions}
        self._namespace = self.cache.hash_description(description)

    @property
    def is_frozen(self) -> bool:
        return True

    def get_cache_key(self, digest: str, view: View) -> str:
        return self.cache.get_key(self._namespace, digest)

    def encode_pixels(self, pixels: Sequence[Tensor], view: View) -> list[CacheEntry]:
        regions = self.settings.region_grid_size, self.settings.region_size
        embeddings = self.model.encode_images(torch.stack(list(pixels)), *regions)
        return [{"embeddings": row} for row in embeddings.half()]

    def encode_classes(self, descriptions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the weights [C, D] and the bias of the classes' logits."""
        prompts = self.settings.prompts
        texts = [prompt.replace("{}", text) for text in descriptions for prompt in prompts]
        rows = torch.cat([self._encode_texts(batch) for batch in batched(texts, _BATCH_SIZE)])
        weights, logit_scale = rows[:, :-1].unflatten(0, (-1, len(prompts))), rows[0, :-1].norm()
        return logit_scale * functional.normalize(weights.sum(1)), rows[0, -1]

    def _encode_texts(self, texts: Sequence[str]) -> Tensor:
        namespace = self.cache.hash_description(self._signature)
        keys = [self.cache.get_key(namespace, self.cache.hash_description({x: 0})) for x in texts]
        entries = self.cache.get_or_compute(
            keys,
            lambda indices: [
                {"weights": row} for row in self.model.encode_texts([texts[i] for i in indices])
            ],
        )
        return torch.stack([entry["weights"] for entry in entries])


class Teacher:
    """Scores image files against the `descriptions` of the classes."""

    def __init__(
        self, extractor: TeacherExtractor, rule: LabelingRule[Any], descriptions: Sequence[str]
    ) -> None:
        self.extractor, self.rule = extractor, rule
        self.weights, self.bias = extractor.encode_classes(descriptions)

    def score_files(self, files: Sequence[ImageFile], deadline: float) -> TeacherOutput:
        """Return the output for as many of `files` as `deadline` allows."""
        predictor = Predictor(self.extractor.load_image, self._score_batch, _BATCH_SIZE)
        return predictor.compute_outputs(files, "Labeling", deadline, MIN_IMAGE_COUNT)

    def _score_batch(self, images: Sequence[ImageInput]) -> TeacherOutput:
        entries = self.extractor.extract_features(images, self.extractor.views[0])
        embeddings = torch.stack([entry["embeddings"] for entry in entries]).float()
        similarities = functional.linear(embeddings, self.weights) + self.bias
        return TeacherOutput(self.rule.compute_logits(similarities), embeddings[:, 0])
