"""Running the requests of many clients through the model together."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import BinaryIO

from foveate.engine.model import Model
from foveate.engine.predictor import PredictionFailure
from foveate.serving.limits import RequestLimits
from foveate.visualization.image_result import ImageResult


@dataclass(eq=False)
class PredictionRequest:
    """An uploaded image `file`, which is not read until its batch runs."""

    file: BinaryIO
    byte_count: int
    pixel_count: int
    threshold: float | None
    future: Future[ImageResult | PredictionFailure] = field(default_factory=Future)

    def read_contents(self) -> bytes:
        self.file.seek(0)
        return self.file.read()


class RequestBatcher:
    """Predicts on one thread. The requests that arrive during a batch form the next one.

    No request waits for a batch to fill. A batch as a whole stays within the `limits` of a single
    request, which bounds the memory of decoding.
    """

    def __init__(self, get_model: Callable[[], Model], limits: RequestLimits) -> None:
        self._get_model, self._limits = get_model, limits
        self._pending_requests: list[PredictionRequest] = []
        self._lock, self._executor = threading.Lock(), ThreadPoolExecutor(1)

    def submit_request(self, request: PredictionRequest) -> Future[ImageResult | PredictionFailure]:
        with self._lock:
            self._pending_requests.append(request)
        self._executor.submit(self._run_next_batch)
        return request.future

    def _run_next_batch(self) -> None:
        if batch := [x for x in self._take_batch() if x.future.set_running_or_notify_cancel()]:
            self._predict_batch(batch)

    def _take_batch(self) -> list[PredictionRequest]:
        """Remove the oldest request, and the later ones that have its threshold and that fit."""
        batch: list[PredictionRequest] = []
        free_byte_count = self._limits.max_byte_count
        free_pixel_count = self._limits.max_pixel_count
        with self._lock:
            for request in list(self._pending_requests):
                fits = (
                    request.byte_count <= free_byte_count
                    and request.pixel_count <= free_pixel_count
                )
                if not batch or (fits and request.threshold == batch[0].threshold):
                    self._pending_requests.remove(request)
                    batch.append(request)
                    free_byte_count -= request.byte_count
                    free_pixel_count -= request.pixel_count
        return batch

    def _predict_batch(self, batch: Sequence[PredictionRequest]) -> None:
        try:
            images = [request.read_contents() for request in batch]
            results = self._get_model().predict(images, threshold=batch[0].threshold)
            for request, result in zip(batch, results, strict=True):
                request.future.set_result(result)
        except Exception as error:
            if len(batch) == 1:
                batch[0].future.set_exception(error)
                return
            for request in batch:  # One client's image must not fail the others' requests.
                if not request.future.done():
                    self._predict_batch([request])
