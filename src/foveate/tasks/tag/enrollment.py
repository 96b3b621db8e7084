"""The state of a tagger that enrollment needs and changes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from foveate.console import logger
from foveate.engine.checkpoint import TensorGroups
from foveate.engine.model_io import SavedModel
from foveate.metrics.tagging import TagMatrix
from foveate.models.glimpse import GlimpseNetwork
from foveate.models.tagger import TaggerNetwork
from foveate.models.tagger_inference import TaggerInference
from foveate.nn.few_shot_tag import TagExamples
from foveate.nn.patch_clusters import ImageClusters, sample_isotropic_clusters
from foveate.tasks.tag.enrolled_tag import EnrolledTag

BACKGROUND_IMAGE_COUNT = 128


@dataclass(frozen=True)
class Enrollment:
    """The tags that were added after training, and the negatives for further tags.

    Attributes:
        network_classes: The classes of the network's outputs. A removed class stays among them,
            since the policy and a softmax depend on every class.
        background: A sample of the training images. None for a model that was saved without one.
    """

    network_classes: tuple[str, ...]
    background: ImageClusters | None = None
    tags: Mapping[str, EnrolledTag] = field(default_factory=dict)

    def create_inference(
        self, network: TaggerNetwork | GlimpseNetwork, classes: tuple[str, ...]
    ) -> TaggerInference:
        if not self.tags and classes == self.network_classes:
            return TaggerInference(network)
        # An enrolled tag takes precedence over a removed class of the same name.
        indices = {name: index for index, name in enumerate([*self.network_classes, *self.tags])}
        classifiers = [tag.create_classifier() for tag in self.tags.values()]
        inference = TaggerInference(network, classifiers, [indices[name] for name in classes])
        return inference.to(next(network.parameters()).device)

    def remove_tags(self, names: Collection[str]) -> Self:
        return replace(self, tags={name: x for name, x in self.tags.items() if name not in names})

    def add_tags(self, names: Sequence[str], targets: TagMatrix, clusters: ImageClusters) -> Self:
        """Return a copy with `names`, fitted to the images' `clusters` and `targets` [N, C]."""
        clusters, tags = clusters.to_dtype(torch.float32), dict(self.tags)
        if self.background:
            background = self.background.to_dtype(torch.float32)
        else:
            channels = clusters.embeddings.shape[1]
            background = sample_isotropic_clusters(BACKGROUND_IMAGE_COUNT, channels)
        for name, column in zip(names, torch.from_numpy(targets).T, strict=True):
            positives, negatives = (clusters.select_images(column == value) for value in (1, 0))
            logger.info(
                f"Enrolling {name}: {positives.image_count} positive and "
                f"{negatives.image_count} negative images."
            )
            if not (self.background or negatives.image_count):
                logger.warning(
                    f"{name} may be predicted too often, since this model stores no features of "
                    "its training images. Add images without the tag to the data."
                )
            examples = TagExamples(positives, negatives, background)
            tags[name] = EnrolledTag.fit(examples, validate_on_background=bool(self.background))
        return replace(self, tags=tags)

    def get_state(self) -> tuple[dict[str, Any], TensorGroups]:
        fitted_parameters = {"network_classes": self.network_classes, "enrolled": [*self.tags]}
        tensors = {f"enrolled.{i}": tag._asdict() for i, tag in enumerate(self.tags.values())}
        tensors["background"] = self.background._asdict() if self.background else {}
        return fitted_parameters, tensors

    @classmethod
    def from_state(cls, saved: SavedModel) -> Self:
        metadata, tensors = saved
        names = metadata.fitted.get("enrolled", ())
        return cls(
            tuple(metadata.fitted.get("network_classes", metadata.classes)),
            ImageClusters(**tensors["background"]) if tensors.get("background") else None,
            {name: EnrolledTag(**tensors[f"enrolled.{i}"]) for i, name in enumerate(names)},
        )
