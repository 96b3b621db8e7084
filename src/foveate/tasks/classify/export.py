"""A classifier as one module, from pixels to a class or unknown, and its attention."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foveate.errors import FoveateError
from foveate.models.glimpse import get_taken_mask
from foveate.onnx_export.onnx_file import Arrays
from foveate.onnx_export.parity import compute_max_error, compute_threshold_error
from foveate.onnx_export.wrapper import ImageExportWrapper
from foveate.tasks.classify.model import Classifier


class ClassifierExportWrapper(ImageExportWrapper):
    output_names = "scores", "label", "familiarity", "windows", "maps"
    takes_single_image = True

    def __init__(self, model: Classifier) -> None:
        if (learner := model.settings.learner) in ("maml", "laplacian"):
            cause = f"has the learner {learner}, which runs an optimization for every prediction"
            raise FoveateError("this model", cause, "Export one with another learner")
        super().__init__(model.extractor.image_loader, model.extractor.resize_rule)
        self.model, self.inference = model, model.inference
        self.thresholds = torch.tensor([*model.thresholds.values()], dtype=torch.float64)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        scores, label, familiarity, *attention = self.inference(images.permute(0, 3, 1, 2))
        is_rejected = familiarity.double() < self.thresholds[label]
        return scores, label.masked_fill(is_rejected, -1), familiarity, *attention

    def compute_parity_error(self, image_path: Path, outputs: Arrays) -> float:
        result, [label] = self.model.predict(image_path, threshold=0), outputs["label"]
        threshold = self.model.thresholds[result.label]
        windows = np.reshape(result.windows, (-1, 2)) / [result.width, result.height]
        is_taken = get_taken_mask(outputs["windows"][0])
        return max(
            compute_max_error([*result.scores.values()], outputs["scores"]),
            float(label not in (-1, self.model.classes.index(result.label))),
            compute_threshold_error(result.familiarity, threshold, label >= 0),
            compute_max_error(result.familiarity, outputs["familiarity"]),
            compute_max_error(windows, outputs["windows"][0, is_taken]),
            compute_max_error(result.maps, outputs["maps"][0, is_taken]),
        )
