"""A detector's embedding and uncertainty of an image."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from foveate.engine.feature_extractor import ImageInput
from foveate.engine.image_summary import ImageSummary, compute_threshold_uncertainties
from foveate.engine.predictor import Predictor
from foveate.models.detector.necks import DetectorInput
from foveate.tasks.detect.candidates import CandidateGenerator
from foveate.tasks.detect.inference import DetectorInference


def create_summary_predictor(
    inference: DetectorInference, threshold: float, class_count: int
) -> Predictor[ImageSummary]:
    """Return a predictor whose uncertainty is the sum over an image's boxes of any score."""
    predictor = inference.create_predictor()

    def summarize_images(images: Sequence[ImageInput]) -> ImageSummary:
        embeddings, detections = _embed_images(inference.generator, images), inference(images)
        scores, labels = detections.scores[:, 0], detections.labels[:, 0]
        box_uncertainties = compute_threshold_uncertainties(scores, scores.new_tensor(threshold))
        uncertainties = scores.new_zeros(len(images), class_count)
        uncertainties.scatter_add_(1, labels, box_uncertainties)
        return ImageSummary(embeddings, uncertainties.sum(1), uncertainties.argmax(1))

    return Predictor(predictor.load_image, summarize_images, predictor.batch_size)


def _embed_images(generator: CandidateGenerator, images: Sequence[ImageInput]) -> Tensor:
    """Return the mean of the frozen backbone's feature map, or else of the neck's coarsest map."""
    extractor, network, embeddings = generator.extractor, generator.network, []
    for entry in extractor.extract_features(images, extractor.views[0]):
        if "feature_map" in entry:
            embeddings.append(entry["feature_map"].float().mean((0, 1)))
        else:
            maps = network.neck(DetectorInput(entry["pixels"][None].to(network.device)))
            embeddings.append(maps.proposal_maps[-1].float().mean((0, 2, 3)))
    return functional.normalize(torch.stack(embeddings))
