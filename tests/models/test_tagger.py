import pytest
import torch

from foveate.tasks.tag.network import create_crop
from foveate.tasks.tag.settings import ViewSettings


@pytest.mark.parametrize("mirror", ["map", "picture"])
@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("position", [(0.5, 0.5), (0, 0), (1, 0), (0, 1), (1, 1)])
def test_crop_maps_its_points_to_image_coordinates(mirror, flip, position):
    feature_map = torch.zeros(1, 8, 8, 1)
    feature_map[0, 2, 5] = 1
    crop = create_crop(ViewSettings(crop=0.75, mirror=mirror), 0, flip, position)
    cropped = crop.crop_map(feature_map.flip(2) if crop.flip_image else feature_map)
    [(row, column)] = cropped[0, ..., 0].nonzero()
    point = crop.to_image_coordinates((torch.stack([column, row]) + 0.5) / 6, map_size=8)
    assert point.tolist() == pytest.approx([5.5 / 8, 2.5 / 8])
