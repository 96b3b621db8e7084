import pytest
import torch

from foveate.nn import (
    CosineClassifier,
)
from foveate.nn.linear_metric import LinearMetric


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def test_whitening_reduces_within_class_variance():
    labels, metric = torch.arange(400) % 4, LinearMetric(64)
    embeddings = torch.eye(64)[labels] + 0.05 * torch.randn(400, 64)
    embeddings[:, -1] = 1.5 * torch.randn(400)

    def compute_accuracy():
        logits = CosineClassifier()(metric(embeddings[:4]), labels[:4], metric(embeddings))
        return (logits.argmax(1) == labels).float().mean()

    before = compute_accuracy()
    metric.fit_whitening(embeddings, labels)
    assert before < 0.8 < 0.95 < compute_accuracy()


def test_between_class_weight_damps_shared_direction_with_one_example_per_class():
    embeddings, metric = torch.eye(32)[:20], LinearMetric(32)
    embeddings[:, -1] = torch.arange(20) % 2 * 2 - 1
    metric.fit_whitening(embeddings, torch.arange(20))
    torch.testing.assert_close(metric.whitening, torch.eye(32))
    metric.fit_whitening(embeddings, torch.arange(20), between_class_weight=0.5)
    shared, class_specific, unused = metric.whitening.diagonal()[[-1, 0, 25]]
    assert shared < 0.5 < 0.8 < class_specific < unused == pytest.approx(1)
