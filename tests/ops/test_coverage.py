from itertools import islice

import pytest
import torch

from foveate.ops.coverage import rank_by_coverage


def create_clusters(cluster_count, size):
    """Return points whose cluster is `row // size`."""
    noise = torch.randn(cluster_count * size, 16, generator=torch.Generator().manual_seed(0))
    return torch.eye(16)[:cluster_count].repeat_interleave(size, 0) + 0.01 * noise


def rank_points(points, uncertainties, max_candidate_count=1000, labeled_rows=()):
    is_labeled = torch.tensor([row in labeled_rows for row in range(len(points))], dtype=torch.bool)
    return rank_by_coverage(points, uncertainties, is_labeled, max_candidate_count)


@pytest.mark.parametrize("max_candidate_count", [1000, 16])
def test_every_cluster_is_visited_before_any_is_repeated(max_candidate_count):
    ranking = rank_points(create_clusters(4, 30), torch.ones(120), max_candidate_count)
    assert {row // 30 for row, _ in islice(ranking, 4)} == {0, 1, 2, 3}


def test_labeled_points_cover_their_cluster():
    ranking = rank_points(create_clusters(4, 10), torch.ones(40), labeled_rows={0, 10, 30})
    rows = [row for row, _ in ranking]
    assert rows[0] // 10 == 2 and set(range(40)) - set(rows) == {0, 10, 30}


def test_clusters_are_ordered_by_uncertainty():
    uncertainties = torch.tensor([0.1, 0.9, 0.0, 0.5]).repeat_interleave(10)
    ranking = rank_points(create_clusters(4, 10), uncertainties)
    assert [row // 10 for row, _ in islice(ranking, 3)] == [1, 3, 0]


@pytest.mark.parametrize(("count", "max_candidate_count"), [(0, 8), (1, 8), (40, 8), (40, 100)])
def test_each_row_is_ranked_once_by_descending_gain(count, max_candidate_count):
    points = create_clusters(4, 10)[:count]
    ranking = list(rank_points(points, torch.zeros(count), max_candidate_count))
    assert sorted(row for row, _ in ranking) == list(range(count))
    gains = [gain for _, gain in ranking]
    assert gains == sorted(gains, reverse=True) and all(0 <= gain <= 1 for gain in gains)
