"""The distribution of a known image's similarity: a prior, updated by held-out exemplars.

Similarities s are modeled as -log(1 - s), which is close to normal for loose and tight classes.
The prior's mean is linear in covariates that one shot already provides. Its parameters are fitted
across data sets and backbones by benchmarks/classify_prior.py.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from foveate.tasks.classify.exemplars import Exemplars

_MAX_SIMILARITY = 0.98
_CLASS_PSEUDOCOUNT = 8
_TAIL_PSEUDOCOUNT = 3
_IMPOSTOR_PSEUDOCOUNT = 10
_MIN_STD = 0.02
# The regressions are not extrapolated beyond the range of the episodes that they were fitted on.
_MAX_FITTED_MEAN, _MAX_OUTLIER_MEAN, _MAX_IMPOSTOR_MEAN = 1.6, 0.7, 1.9


class Prior(NamedTuple):
    """The prior's parameters. A pair is (single-class cohort, multiclass cohort).

    Attributes:
        coefficients: The mean's regression coefficients, for the columns of `_build_covariates`.
        mean_pseudocounts: The weight of the prior's mean, as a number of held-out values.
        mean_stds: The std of the true mean around the prior's mean, as a fraction of the latter.
        std_coefficients: The regression coefficients of log(std), on the mean and, with many
            classes, on `CohortStatistics.impostor_std`.
        variance_pseudocount: The weight of the prior's variance, as a number of held-out values.
    """

    coefficients: Tensor
    mean_pseudocounts: Tensor
    mean_stds: Tensor
    std_coefficients: Tensor
    variance_pseudocount: Tensor


PRIOR = Prior(
    coefficients=torch.tensor([0.779, 2.264, -0.42, 0.176, 0.703, -0.088, 0.791, 0.375, 0.152]),
    mean_pseudocounts=torch.tensor([1.614, 1.477]),
    mean_stds=torch.tensor([0.22, 0.084]),
    std_coefficients=torch.tensor([-2.047, 0.794, 0.182, 0.075, 0.443]),
    variance_pseudocount=torch.tensor(8.222),
)


class CohortStatistics(NamedTuple):
    """Statistics of a cohort's transformed similarities, with a row for each of its C classes.

    Attributes:
        covariates: The covariates of a new image of the class, [C, F].
        held_out_covariates: The mean covariates of the held-out exemplars, [C, F].
        held_out_mean: The mean transformed similarity of the held-out exemplars.
        class_offset: The class's deviation from `held_out_mean`, shrunk toward zero.
        relevance: The weight of the held-out statistics; below 1 for a class that has none.
        variance: The variance of the residuals around the class means.
        degrees_of_freedom: The number of groups less the number of classes.
        class_count: The number of classes in the cohort.
        impostor_std: The std of the exemplars' similarities with their own class excluded.
        residual_quantiles: The residuals' quantiles at each of P rejection rates, [C, P].
    """

    covariates: Tensor
    held_out_covariates: Tensor
    held_out_mean: Tensor
    class_offset: Tensor
    relevance: Tensor
    variance: Tensor
    degrees_of_freedom: Tensor
    class_count: Tensor
    impostor_std: Tensor
    residual_quantiles: Tensor


def transform_similarities(similarities: Tensor) -> Tensor:
    return -(-similarities.clamp(max=_MAX_SIMILARITY)).log1p()


def compute_statistics(exemplars: Exemplars, outliers: Tensor, rates: Tensor) -> CohortStatistics:
    """Summarize one cohort for the rejection `rates` [P], given embeddings of `outliers` [K, D]."""
    similarities, counts = exemplars.compute_held_out_similarities(), exemplars.labels.bincount()
    class_count, is_valid = len(counts), similarities.support_counts > 0
    values = transform_similarities(similarities.without_group[is_valid])
    labels = exemplars.labels[is_valid]
    value_count = max(len(values), 1)
    mean = values.sum() / value_count
    deviations = values - mean
    sums = torch.zeros(class_count).index_add(0, labels, deviations)
    value_counts = labels.bincount(minlength=class_count)
    divisors = value_counts + _CLASS_PSEUDOCOUNT
    relevance = 1 - (value_counts == 0).float() / (value_counts.count_nonzero() + 1)
    residuals = deviations - (sums[labels] - deviations) / (divisors[labels] - 1)
    group_count = torch.stack([exemplars.labels, exemplars.group_ids]).unique(dim=1).shape[1]

    outlier_mean = transform_similarities((exemplars.embeddings @ outliers.T).mean())
    impostor_values = transform_similarities(similarities.without_class)
    cohort_covariates = (
        outlier_mean.clamp(max=_MAX_OUTLIER_MEAN),
        impostor_values.mean().clamp(max=_MAX_IMPOSTOR_MEAN),
        class_count,
    )
    support_counts = similarities.support_counts[is_valid]
    held_out_covariates = _build_covariates(support_counts, *cohort_covariates)
    quantiles = residuals.quantile(rates) if len(values) else torch.zeros_like(rates)
    return CohortStatistics(
        covariates=_build_covariates(counts, *cohort_covariates),
        held_out_covariates=(held_out_covariates.sum(0) / value_count).expand(class_count, -1),
        held_out_mean=mean.expand(class_count),
        class_offset=sums / divisors,
        relevance=relevance,
        variance=(residuals.square().sum() / max(value_count - 1, 1)).expand(class_count),
        degrees_of_freedom=torch.full_like(counts, group_count - class_count),
        class_count=torch.full_like(counts, class_count),
        impostor_std=impostor_values.std(correction=0).clamp(min=_MIN_STD).expand(class_count),
        residual_quantiles=quantiles.expand(class_count, -1),
    )


def predict_quantiles(statistics: CohortStatistics, rates: Tensor, prior: Prior = PRIOR) -> Tensor:
    """Return the quantiles [C, P] of known images' transformed similarities at `rates` [P]."""
    count, pair_index = statistics.degrees_of_freedom, (statistics.class_count > 1).long()
    data_weight = statistics.relevance * count / (count + prior.mean_pseudocounts[pair_index])
    error = statistics.held_out_mean - statistics.held_out_covariates @ prior.coefficients
    mean = statistics.covariates @ prior.coefficients + data_weight * error

    weight = (statistics.class_count - 1) / (statistics.class_count + _IMPOSTOR_PSEUDOCOUNT)
    clamped_mean = mean.clamp(max=_MAX_FITTED_MEAN)
    log_std = statistics.impostor_std.log()
    ones = torch.ones_like(clamped_mean)
    std_covariates = [ones, clamped_mean, weight, weight * clamped_mean, weight * log_std]
    prior_variance = (2 * torch.stack(std_covariates, dim=1) @ prior.std_coefficients).exp()
    variance_weight = count / (count + prior.variance_pseudocount)
    variance = prior_variance.lerp(statistics.variance, variance_weight)
    variance = variance + (1 - data_weight) * (clamped_mean * prior.mean_stds[pair_index]).square()
    normal_quantiles = variance.sqrt()[:, None] * torch.special.ndtri(rates)
    # The empirical quantile takes over as more held-out values are expected in the tail.
    tail_counts = count[:, None] * rates.minimum(1 - rates)
    tail_weights = statistics.relevance[:, None] * tail_counts / (tail_counts + _TAIL_PSEUDOCOUNT)
    offsets = normal_quantiles.lerp(statistics.residual_quantiles, tail_weights)
    return (mean + statistics.class_offset)[:, None] + offsets


def estimate_thresholds(exemplars: Exemplars, outliers: Tensor, rate: float) -> Tensor:
    """Return each class's similarity threshold that rejects the fraction `rate` of its images."""
    rates = torch.tensor([rate]).clamp(1e-6, 1 - 1e-6)
    quantiles = predict_quantiles(compute_statistics(exemplars, outliers, rates), rates)
    return (-(-quantiles[:, 0]).expm1()).clamp(max=_MAX_SIMILARITY)


def _build_covariates(
    shots: Tensor, outlier_mean: Tensor, impostor_mean: Tensor, class_count: int
) -> Tensor:
    """Return the covariates [N, F] of classes with `shots` [N] examples.

    Args:
        outlier_mean: The mean transformed similarity between exemplars and outliers.
        impostor_mean: The mean transformed similarity of exemplars with their class excluded.
    """
    ones, is_multiclass = torch.ones(len(shots)), float(class_count > 1)
    single_class_columns = [ones, outlier_mean * ones, 1 / shots]
    multiclass_columns = [ones, outlier_mean * ones, 1 / shots, impostor_mean * ones]
    multiclass_columns += [ones / class_count, impostor_mean * ones / class_count]
    columns = [(1 - is_multiclass) * x for x in single_class_columns]
    columns += [is_multiclass * x for x in multiclass_columns]
    return torch.stack(columns, dim=1)
