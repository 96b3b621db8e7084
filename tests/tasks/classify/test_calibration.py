import numpy as np
import pytest
import torch

from foveate.tasks.classify.calibration import CalibrationSet
from foveate.tasks.classify.metric_cosines import SHOT_COUNTS, MetricCosines


def create_cosines(*values_by_cohort):
    """Use the same values at every class size."""
    cosines = MetricCosines.create_empty()
    for cohort, values in enumerate(values_by_cohort):
        columns = torch.as_tensor(values).float().unsqueeze(1).expand(-1, len(SHOT_COUNTS))
        cosines = cosines.add_examples(columns, [cohort] * len(values))
    return cosines


def test_fit_recovers_the_logit_scale_of_sampled_labels():
    torch.manual_seed(0)
    logits = torch.randn(4000, 5)
    labels = torch.distributions.Categorical(logits=3 * logits).sample()
    scale, _ = CalibrationSet("abcde", [], logits, labels, logits).fit_logit_scale()
    assert scale == pytest.approx(3, rel=0.1)


def test_class_with_fewer_examples_has_a_lower_threshold():
    values = torch.linspace(0.002, 0.2, 99).unsqueeze(1) * torch.tensor([1, 2, 3, 4])
    cosines = MetricCosines.create_empty().add_examples(values, [0] * 99)
    assert cosines.compute_thresholds([0, 0], [1, 4], 0.5) == pytest.approx(
        [0.101, 0.303], abs=1e-3
    )


@pytest.mark.parametrize("count", [3, 5, 15, 100])
def test_threshold_from_few_cosines_accepts_known_and_rejects_distant_images(count):
    generator = np.random.default_rng(0)
    samples = map(create_cosines, generator.normal(0.7, 0.1, (300, count)))
    thresholds = np.array([x.compute_thresholds([0], [4], 0.97)[0] for x in samples])
    assert np.mean(generator.normal(0.7, 0.1, (200, 1)) < thresholds) < 0.04
    assert np.mean(thresholds > 0.2) > 0.9


def test_cohort_weights_its_own_cosines_by_their_count():
    cosines = create_cosines([0.2] * 1000, [0.8] * 60, [0.8] * 15)
    assert cosines.compute_thresholds([1, 2, 3], [4] * 3, 0.9) == pytest.approx([0.8, 0.5, 0.2])
