import torch

from foveate.nn.patch_clusters import CLUSTER_COUNT, cluster_patches


def test_single_distinct_patch_gets_its_own_cluster():
    patches = torch.eye(3)[[0] * 200 + [1] * 99 + [2]]
    centroids, fractions = cluster_patches(patches)
    assert centroids.shape == (CLUSTER_COUNT, 3)
    torch.testing.assert_close(centroids.norm(dim=1), torch.ones(CLUSTER_COUNT))
    torch.testing.assert_close(fractions @ centroids, patches.mean(0))
    assert sorted((300 * fractions[fractions > 0]).round().tolist()) == [1, 99, 200]
