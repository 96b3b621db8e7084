"""Timing a frozen backbone in each precision, once for each machine."""

import json
import time
from collections.abc import Sequence

import onnxruntime
import torch

from foveate.cache.artifact_cache import ArtifactCache
from foveate.models.backbone import Backbone
from foveate.models.precision import Precision

_DEFAULT_IMAGE_SIZE = 224
_MIN_ROUND_COUNT, _MAX_ROUND_COUNT, _TIME_LIMIT_SECONDS = 2, 4, 4


def get_seconds_by_precision(
    backbone: Backbone, precisions: Sequence[Precision]
) -> dict[Precision, float]:
    """Return the CPU seconds per image, from the cache if this machine has been timed before.

    int8 is omitted if it fails. Such a result is not cached, since the failure may be transient.
    """
    machine = dict(torch.cpu.get_capabilities()) | {"threads": torch.get_num_threads()}
    timings = ArtifactCache({"timings": machine, "onnxruntime": onnxruntime.__version__})
    architecture = backbone.name, backbone.image_size, backbone.multi_layer, backbone.patch_stride
    name = [architecture, backbone.cpu_bfloat16, precisions]
    if content := timings.get_content(name):
        return json.loads(content)
    seconds = measure_seconds(backbone, precisions)
    is_complete = len(seconds) == len(precisions)
    return timings.get_or_compute_json(name, lambda: seconds) if is_complete else seconds


@torch.no_grad()
def measure_seconds(backbone: Backbone, precisions: Sequence[Precision]) -> dict[Precision, float]:
    """Return each precision's fastest round, with an image for each thread.

    Other processes distort CPU time less than wall time. The first round creates the sessions.
    """
    size, image_count = backbone.image_size or _DEFAULT_IMAGE_SIZE, torch.get_num_threads()
    shape, generator = (image_count, size, size, 3), torch.Generator().manual_seed(0)
    images = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    seconds: dict[Precision, list[float]] = {precision: [] for precision in precisions}
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    for round_index in range(_MAX_ROUND_COUNT):
        if round_index >= _MIN_ROUND_COUNT and time.monotonic() > deadline:
            break
        for precision in list(seconds):
            with backbone.use_precision(precision):
                start = time.process_time()
                backbone(images)
                seconds[precision].append((time.process_time() - start) / image_count)
                if backbone.has_int8_failed:
                    del seconds[precision]
    return {precision: min(values) for precision, values in seconds.items()}
