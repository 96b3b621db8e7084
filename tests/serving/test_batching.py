import io
import threading

import pytest

from foveate.serving.batching import PredictionRequest, RequestBatcher
from foveate.serving.limits import RequestLimits


class RecordingModel:
    """Returns each image as its result, and blocks in the first batch until `can_finish` is set."""

    def __init__(self):
        self.batches, self.has_started, self.can_finish = [], threading.Event(), threading.Event()

    def predict(self, images, threshold):
        self.has_started.set()
        self.can_finish.wait()
        self.batches.append(b"".join(images))
        if b"!" in images:
            raise RuntimeError
        return images


def submit_while_busy(requests):
    """Submit each (contents, pixel count, threshold), and return the model and the futures."""
    model = RecordingModel()
    batcher = RequestBatcher(lambda: model, RequestLimits(max_megapixels=1))
    batcher.submit_request(PredictionRequest(io.BytesIO(b"_"), 1, 1, None))
    model.has_started.wait()
    futures = [
        batcher.submit_request(PredictionRequest(io.BytesIO(x), 1, *rest)) for x, *rest in requests
    ]
    model.can_finish.set()
    return model, futures


def test_waiting_requests_are_batched_by_threshold_within_the_pixel_limit():
    model, futures = submit_while_busy(
        [(b"a", 600_000, None), (b"b", 1, 0.5), (b"c", 600_000, None), (b"d", 1, None)]
    )
    assert [future.result() for future in futures] == [b"a", b"b", b"c", b"d"]
    assert model.batches == [b"_", b"ad", b"b", b"c"]


def test_exception_fails_only_its_own_request():
    _, [first, failing, last] = submit_while_busy([(x, 1, None) for x in (b"a", b"!", b"b")])
    assert (first.result(), last.result()) == (b"a", b"b")
    with pytest.raises(RuntimeError):
        failing.result()
