"""The state of a detector that enrollment needs and changes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from foveate.console import logger
from foveate.data.dataset import Dataset
from foveate.engine.checkpoint import TensorGroups
from foveate.engine.model_io import SavedModel
from foveate.models.detector.enrolled import EnrolledNetwork
from foveate.models.detector.network import DetectorNetwork
from foveate.nn import Candidates, Rule, Survivors
from foveate.tasks.boxes.postprocessing import Postprocessor
from foveate.tasks.detect.enrolled_class import ClassFitter, EnrolledClass, create_scorer

BACKGROUND_PATCH_COUNT = 2048

ENROLLED_RULE = Rule(iou=0.3)
"""The boxes of an enrolled class are loose, so its duplicates overlap less than usual."""


@dataclass(frozen=True)
class Enrollment:
    """The classes that were added after training, and the negatives for further classes.

    Attributes:
        network_classes: The classes of the network's outputs. A removed class stays among them.
        background: A sample of the training images' patches, [N, D]. Empty for a model that was
            saved without one.
    """

    network_classes: tuple[str, ...]
    background: Tensor = field(default_factory=lambda: torch.zeros(0))
    classes: Mapping[str, EnrolledClass] = field(default_factory=dict)

    def extend_network(self, network: DetectorNetwork) -> DetectorNetwork:
        if not self.classes:
            return network
        return EnrolledNetwork(network, create_scorer([*self.classes.values()]))

    def extend_postprocessor(
        self, trained: Postprocessor, classes: Sequence[str], enrolled: Postprocessor
    ) -> Postprocessor:
        """Return a postprocessor for `extend_network`, whose labels are indices into `classes`."""
        if not self.classes and tuple(classes) == self.network_classes:
            return trained
        # An enrolled class takes precedence over a removed class of the same name.
        indices = {name: index for index, name in enumerate([*self.network_classes, *self.classes])}
        label_map = [-1] * (len(self.network_classes) + len(self.classes))
        for label, name in enumerate(classes):
            label_map[indices[name]] = label
        return _SplitPostprocessor(trained, enrolled, len(self.network_classes), label_map)

    def remove_classes(self, names: Collection[str]) -> Self:
        classes = {name: x for name, x in self.classes.items() if name not in names}
        return replace(self, classes=classes)

    def add_classes(
        self, names: Sequence[str], dataset: Dataset, fitter: ClassFitter, threshold: float
    ) -> Self:
        if not len(self.background):
            logger.warning(
                "This model stores no features of its training images, so an enrolled class may "
                "be predicted too often. Choose examples that also show other objects."
            )
        background = self.background.view(-1, fitter.channel_count)
        classes = {name: fitter.fit_class(name, dataset, background, threshold) for name in names}
        return replace(self, classes={**self.classes, **classes})

    def get_state(self) -> tuple[dict[str, Any], TensorGroups]:
        fitted_parameters = {"network_classes": self.network_classes, "enrolled": [*self.classes]}
        tensors = {f"enrolled.{i}": x._asdict() for i, x in enumerate(self.classes.values())}
        return fitted_parameters, tensors | {"background": {"patches": self.background}}

    @classmethod
    def from_state(cls, saved: SavedModel) -> Self:
        metadata, tensors = saved
        names = metadata.fitted.get("enrolled", ())
        return cls(
            tuple(metadata.fitted.get("network_classes", metadata.classes)),
            tensors.get("background", {}).get("patches", torch.zeros(0)),
            {name: EnrolledClass(**tensors[f"enrolled.{i}"]) for i, name in enumerate(names)},
        )


@dataclass(frozen=True)
class _SplitPostprocessor:
    """Keeps the candidates of enrolled classes away from `trained`, whose scores they would change.

    Attributes:
        label_map: The model's label for each label of the network, or -1 for a removed class,
            whose boxes still decide whether an image is tiled.
    """

    trained: Postprocessor
    enrolled: Postprocessor
    trained_count: int
    label_map: list[int]

    def __call__(self, images: Sequence[Candidates]) -> list[Survivors]:
        trained_parts = _suppress_rows(self.trained, images, 0, self.trained_count)
        enrolled_parts = _suppress_rows(
            self.enrolled, images, self.trained_count, len(self.label_map)
        )
        return list(map(self._merge_parts, trained_parts, enrolled_parts))

    def _merge_parts(self, *parts: Survivors) -> Survivors:
        boxes, scores, labels, indices = map(torch.cat, zip(*parts, strict=True))
        labels = torch.tensor(self.label_map, device=labels.device)[labels]
        rows = scores.argsort(descending=True, stable=True)
        return Survivors(boxes[rows], scores[rows], labels[rows], indices[rows])


def _suppress_rows(
    postprocessor: Postprocessor, images: Sequence[Candidates], first_label: int, end_label: int
) -> list[Survivors]:
    rows = [((x.labels >= first_label) & (x.labels < end_label)).nonzero()[:, 0] for x in images]
    outputs = postprocessor(list(map(Candidates.select_rows, images, rows)))
    return [x._replace(indices=row[x.indices]) for x, row in zip(outputs, rows, strict=True)]
