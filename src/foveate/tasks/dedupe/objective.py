"""The loss and the validation of the duplicate removal network."""

import torch
from torch import Tensor

from foveate.engine.training_loop import Objective
from foveate.metrics.detection import CocoPrecision
from foveate.nn import Candidates, Rule, Truth
from foveate.ops.boxes import flip_boxes, shift_box_edges
from foveate.tables import Metrics
from foveate.tasks.boxes.postprocessing import suppress_duplicates
from foveate.tasks.dedupe.dataset import CandidateDataset
from foveate.tasks.dedupe.settings import DedupeSettings


class DedupeObjective(Objective):
    monitor = "validation_AP"

    def __init__(
        self,
        settings: DedupeSettings,
        initial_rule: Rule,
        dataset: CandidateDataset,
        validation: CandidateDataset | None,
    ) -> None:
        super().__init__(settings, [x.compute_digest() for x in (dataset, validation) if x])
        self.settings, self.dataset, self.validation = settings, dataset, validation
        self.example_count = len(dataset)
        class_count = len(dataset.classes)
        self.network = settings.create_network(class_count, dataset.extractor, initial_rule)

    def forward(self, indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        batch, device = self.dataset.select_images(indices), self.network.thresholds.device
        targets = (image.to(device) for image in batch.targets)
        pairs = map(self._augment_boxes, batch.load_inputs(device), targets)
        loss = self.network.loss(*zip(*pairs, strict=True))
        return loss, {"loss": loss}

    def compute_validation_metrics(self) -> Metrics:
        if not (dataset := self.validation):
            return {}
        inputs = dataset.load_inputs(self.network.thresholds.device)
        survivors = suppress_duplicates(self.network, inputs)
        coco_precision = CocoPrecision.from_detections(
            survivors, dataset.targets, len(dataset.classes)
        )
        metrics = coco_precision.compute_ap_metrics()
        return {self.monitor: metrics["AP"]} if metrics else {}

    def _augment_boxes(self, candidates: Candidates, targets: Truth) -> tuple[Candidates, Truth]:
        if not (jitter := self.settings.jitter):
            return candidates, targets
        boxes = shift_box_edges(candidates.boxes, jitter * torch.randn_like(candidates.boxes))
        if self.settings.flip_probability and torch.rand(()) < self.settings.flip_probability:
            boxes = flip_boxes(boxes, 0)
            targets = targets._replace(boxes=flip_boxes(targets.boxes, 0))
        return candidates._replace(boxes=boxes), targets
