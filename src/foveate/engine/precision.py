"""Selecting a frozen backbone's precision on a CPU, by its speed and by its accuracy."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foveate import distributed
from foveate.console import logger
from foveate.data.dataset import Dataset
from foveate.engine.feature_extractor import FeatureExtractor, ImageFile
from foveate.engine.settings import PrecisionSetting
from foveate.engine.trainer import Trainer
from foveate.errors import FoveateError
from foveate.models.backbone import Backbone
from foveate.models.precision import Precision, has_fast_bfloat16, has_fast_int8
from foveate.models.timing import get_seconds_by_precision

_SAMPLE_COUNT, _TIME_LIMITED_SAMPLE_COUNT, _SAMPLES_PER_LABEL = 24, 9, 3
_MIN_COSINE, _MAX_ACCURACY_DROP = 0.97, 0.03
_LOGIT_SCALE = 20
_MIN_SPEEDUP = 1.15  # A smaller gain is within the noise of a short timing.
_MAX_Z_SCORE = 2


def resolve_precision(
    requested: PrecisionSetting,
    extractor: FeatureExtractor,
    trainer: Trainer,
    sources: Sequence[tuple[Any, frozenset[str]]],
) -> Precision:
    """Return the precision for the setting `requested`, and set `extractor` to it if "auto".

    "auto" selects the fastest precision whose embeddings separate a sample of images as well as
    float embeddings do. Checkpoints store the result, since a resumed run may time differently.

    Args:
        sources: Pairs of an input of `extractor.embed_images` and its labels, to sample from.
    """
    can_quantize = extractor.can_quantize
    if requested == "int8" and not can_quantize:
        cause = "int8 needs a frozen plain ViT, and for classify attention by windows"
        raise FoveateError("setting backbone.precision", cause, "Leave it auto")
    if requested != "auto":
        return requested
    has_choice = distributed.broadcast_value(can_quantize and trainer.device.type == "cpu")
    if not (has_choice and sources):
        return "float"

    def select_precision() -> Precision:
        backbone = extractor.get_backbone()
        candidates = distributed.run_on_main_process(lambda: _list_faster_precisions(backbone))
        count = _TIME_LIMITED_SAMPLE_COUNT if trainer.time_budget.is_limited else _SAMPLE_COUNT
        sample = [sources[i] for i in _shuffle_by_label([labels for _, labels in sources])[:count]]
        return next((x for x in candidates if _is_accurate(x, extractor, sample)), "float")

    precision = trainer.checkpoints.get_or_store_decision("precision", select_precision)
    extractor.set_precision(precision)
    logger.info(f"The backbone runs in {precision}.")
    return precision


def confirm_precision(
    precision: Precision, extractor: FeatureExtractor, find_errors: Callable[[], Tensor]
) -> Precision:
    """Return `precision`, or float if a trained model errs less in it. Set `extractor` to that.

    Quantization changes a few decisions near the threshold in both directions. McNemar's test
    separates that from a loss of accuracy.

    Args:
        find_errors: Returns whether each of the model's decisions on validation images is wrong.
    """
    is_wrong = find_errors()
    extractor.set_precision("float")
    is_wrong_in_float = find_errors()
    changed_count = int((is_wrong != is_wrong_in_float).sum())
    extra_error_count = int(is_wrong.sum() - is_wrong_in_float.sum())
    logger.info(
        f"Against float, {precision} changes {changed_count} validation decisions, and the error "
        f"count by {extra_error_count:+d}."
    )
    if distributed.broadcast_value(extra_error_count > _MAX_Z_SCORE * math.sqrt(changed_count)):
        logger.info("The backbone runs in float from here on.")
        return "float"
    extractor.set_precision(precision)
    return precision


def list_labeled_files(
    dataset: Dataset, trainer: Trainer
) -> list[tuple[ImageFile, frozenset[str]]]:
    """Return the readable images of `dataset`, as the `sources` of `resolve_precision`."""
    digests = trainer.image_scan.digests
    return [
        (ImageFile(x.path, digests[x.path]), x.tags) for x in dataset.samples if x.path in digests
    ]


def _list_faster_precisions(backbone: Backbone) -> list[Precision]:
    """Return the precisions that are clearly faster than float on this machine, fastest first."""
    candidates: list[Precision] = ["int8"] if has_fast_int8(backbone.device) else []
    if has_fast_bfloat16(backbone.device) and not backbone.cpu_bfloat16:
        candidates.append("bfloat16")
    if not candidates:
        return []
    seconds = get_seconds_by_precision(backbone, ["float", *candidates])
    times_text = ", ".join(f"{1000 * value:.0f} ms in {name}" for name, value in seconds.items())
    logger.info(f"On this machine, an image takes {times_text}.")
    faster_precisions = (
        x for x in candidates if _MIN_SPEEDUP * seconds.get(x, math.inf) < seconds["float"]
    )
    return sorted(faster_precisions, key=seconds.__getitem__)


def _is_accurate(
    precision: Precision, extractor: FeatureExtractor, sample: Sequence[tuple[Any, frozenset[str]]]
) -> bool:
    images, labels = zip(*sample, strict=True)
    float_embeddings = functional.normalize(extractor.embed_images(images))
    extractor.set_precision(precision)
    embeddings = functional.normalize(extractor.embed_images(images))
    has_failed = extractor.get_backbone(extractor.views[0].size).has_int8_failed
    extractor.set_precision("float")
    cosine = float((float_embeddings * embeddings).sum(1).mean())
    accuracy_change = _compute_knn_accuracy(embeddings, labels)
    accuracy_change -= _compute_knn_accuracy(float_embeddings, labels)
    logger.info(
        f"On {len(images)} images, {precision} has a cosine of {cosine:.3f} with float, and "
        f"changes the nearest-neighbor accuracy by {accuracy_change:+.1%}."
    )
    is_close = cosine >= _MIN_COSINE and accuracy_change >= -_MAX_ACCURACY_DROP
    return distributed.broadcast_value(is_close and not has_failed)


def _shuffle_by_label(labels: Sequence[frozenset[str]]) -> list[int]:
    """Return shuffled indices, in groups with equal labels so that each image has neighbors."""
    indices_by_label = defaultdict(list)
    for index in random.Random(0).sample(range(len(labels)), len(labels)):
        indices_by_label[labels[index]].append(index)
    positions = {i: n for indices in indices_by_label.values() for n, i in enumerate(indices)}
    return sorted(positions, key=lambda index: positions[index] // _SAMPLES_PER_LABEL)


def _compute_knn_accuracy(embeddings: Tensor, labels: Sequence[frozenset[str]]) -> float:
    """Return the leave-one-out Jaccard index of `labels`, weighted by a softmax of similarity."""
    jaccard = [[len(a & b) / len(a | b) if a | b else 1 for b in labels] for a in labels]
    logits = (_LOGIT_SCALE * embeddings @ embeddings.T).cpu().fill_diagonal_(-1e4)
    return float((logits.softmax(1) * torch.tensor(jaccard)).sum(1).mean())
