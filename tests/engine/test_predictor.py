import itertools
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from foveate.engine.feature_extractor import ImageInput
from foveate.engine.predictor import PredictionFailure, Predictor
from foveate.errors import UnreadableImageError


class Output(NamedTuple):
    indices: Tensor
    pairs: Tensor


def load_image(source):
    """A source is a file name: an index, or anything else for an unreadable image."""
    if not str(source).isdigit():
        raise UnreadableImageError(source, "not an index", "Rename it")
    return ImageInput(source, None, pytest.fail)


def build_result(image, output):
    assert output.pairs.is_cpu and output.pairs.tolist() == [int(str(image.source))] * 2
    return output.indices.item()


@pytest.fixture
def batch_sizes():
    return []


@pytest.fixture
def predictor(batch_sizes, device):
    def forward(images):
        assert not torch.is_grad_enabled()
        batch_sizes.append(len(images))
        indices = torch.tensor([int(str(image.source)) for image in images], device=device)
        return Output(indices, indices[:, None].expand(-1, 2))

    return Predictor(load_image, forward, batch_size=3)


@pytest.mark.parametrize(("count", "expected_sizes"), [(0, []), (3, [3]), (200, [3] * 66 + [2])])
def test_results_are_batched_and_in_order(predictor, batch_sizes, count, expected_sizes):
    assert list(predictor.predict(map(str, range(count)), build_result)) == list(range(count))
    assert batch_sizes == expected_sizes


def test_single_image_returns_its_result_or_raises(predictor):
    assert predictor.predict("7", build_result) == 7
    with pytest.raises(UnreadableImageError) as raised:
        predictor.predict("bad", build_result)
    assert str(raised.value.subject) == "bad"


def test_failure_replaces_the_result_of_an_unreadable_image(predictor, batch_sizes):
    results = list(predictor.predict(["0", "a", "2", "b", "c", "d", "6"], build_result))
    names = [x.image if isinstance(x, PredictionFailure) else x for x in results]
    assert names == [0, "a", 2, "b", "c", "d", 6]
    assert batch_sizes == [2, 1]
    assert results[1].to_json() == {"image": "a", "error": "a: not an index. Rename it."}


def test_prediction_is_lazy(predictor, batch_sizes):
    counter = itertools.count()
    results = predictor.predict(map(str, counter), build_result)
    assert batch_sizes == []
    assert list(itertools.islice(results, 4)) == [0, 1, 2, 3]
    assert batch_sizes == [3, 3]
    assert next(counter) < 100  # The prefetch queue is bounded.


def test_gradients_stay_enabled_between_results(predictor):
    assert all(torch.is_grad_enabled() for _ in predictor.predict(["0", "1"], build_result))


def test_outputs_are_concatenated_in_order(predictor):
    output = predictor.compute_outputs(range(8))
    assert isinstance(output, Output) and output.indices.is_cpu
    assert output.pairs.tolist() == [[index] * 2 for index in range(8)]


def test_unreadable_image_fails_an_evaluation(predictor):
    with pytest.raises(UnreadableImageError):
        predictor.compute_outputs([0, "bad"])


@pytest.mark.parametrize(
    ("deadline", "min_count", "expected_count"), [(0, 0, 3), (0, 4, 6), (2.5, 0, 9), (9, 0, 14)]
)
def test_deadline_ends_the_outputs_after_min_count(
    predictor, batch_sizes, monkeypatch, deadline, min_count, expected_count
):
    monkeypatch.setattr(
        "foveate.distributed.get_main_process_time", lambda: len(batch_sizes)
    )  # 1 s for each batch.
    output = predictor.compute_outputs(range(14), deadline=deadline, min_count=min_count)
    assert output.indices.tolist() == list(range(expected_count))
    assert sum(batch_sizes) == expected_count
