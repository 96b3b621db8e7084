"""A tagger as one module, from pixels to tags and their regions."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foveate.errors import FoveateError
from foveate.metrics.thresholds import resolve_thresholds
from foveate.models.backbone import BackboneOutput
from foveate.models.glimpse import GlimpseNetwork, get_taken_mask
from foveate.models.precision import round_to_float16
from foveate.models.tagger import TaggerOutput
from foveate.onnx_export.onnx_file import Arrays
from foveate.onnx_export.parity import compute_max_error, compute_threshold_error
from foveate.onnx_export.wrapper import ImageExportWrapper
from foveate.tasks.tag.model import Tagger


class TaggerExportWrapper(ImageExportWrapper):
    output_names = "scores", "kept", "boxes", "points", "glimpses", "windows"

    def __init__(self, model: Tagger) -> None:
        [rule, *other_rules] = model.extractor.resize_rules.values()
        if other_rules:
            raise FoveateError("this model", "has several image sizes", "Train with one --size")
        self.takes_single_image = isinstance(model.network, GlimpseNetwork)
        super().__init__(model.extractor.image_loader, rule)
        self.model, self.backbone = model, model.extractor.get_backbone()
        self.inference = model.inference
        self.thresholds = torch.from_numpy(resolve_thresholds(model.classes, model.thresholds))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        scores, boxes, points, glimpses, windows, _ = self._run_network(images)
        return scores.float(), scores >= self.thresholds, boxes, points, glimpses, windows

    def _run_network(self, images: Tensor) -> TaggerOutput:
        if isinstance(network := self.model.network, GlimpseNetwork):
            return self.inference(network.layout.create_pixel_encoder(self.backbone, [images[0]]))
        features = {}
        for _, flip in self.model.extractor.views:
            output = self.backbone(images.flip(2) if flip else images)
            features[flip] = BackboneOutput(*(round_to_float16(x).float() for x in output[:2]))
        return self.inference([features[crop.flip_image] for crop in network.crops])

    def compute_parity_error(self, image_path: Path, outputs: Arrays) -> float:
        """Return the maximum error against `predict`.

        Regions are compared only for the predicted tags and the top-scoring tag, since the region
        of an absent tag is arbitrary.
        """
        model, result = self.model, self.model.predict(image_path, threshold=0)
        top_label, *other_labels = result.labels
        labels = [top_label, *(x for x in other_labels if x.score >= model.thresholds[x.name])]
        scores, size = [*result.scores.values()], np.array([result.width, result.height])
        expected_regions = np.reshape([[*x.box, *x.point] for x in labels], (-1, 3, 2)) / size
        class_indices = [model.classes.index(label.name) for label in labels]
        regions = np.hstack([outputs["boxes"][0], outputs["points"][0]])
        windows = outputs["windows"][0, get_taken_mask(outputs["windows"][0])]
        glimpses = outputs["glimpses"][0, : len(windows) if self.takes_single_image else None]
        return max(
            compute_max_error(scores, outputs["scores"]),
            compute_threshold_error(scores, self.thresholds.numpy(), outputs["kept"]),
            compute_max_error(expected_regions, regions[class_indices]),
            compute_max_error(np.reshape(result.glimpses, (-1, 2)) / size, glimpses),
            compute_max_error(np.reshape(result.windows, (-1, 2)) / size, windows),
        )
