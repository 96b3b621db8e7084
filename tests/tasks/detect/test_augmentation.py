import numpy as np
import pytest
import torch
from torch.testing import assert_close

from foveate.nn import Truth
from foveate.tasks.detect.augmentation import Crop, augment_sample, collate_crops
from foveate.tasks.detect.settings import AugmentationSettings


def average_patches(pixels):
    return torch.nn.functional.avg_pool2d(pixels.movedim(2, 0), 16).movedim(0, 2)


@pytest.mark.parametrize("seed", range(20))
def test_boxes_stay_aligned_with_pixels_and_features(seed, device):
    torch.manual_seed(seed)
    # The channels are the object's mask, and each pixel's y and x.
    pixels = torch.stack([torch.zeros(160, 256), *torch.from_numpy(np.indices((160, 256)))], -1)
    pixels[48:112, 96:144, 0] = 255
    entry = {"pixels": pixels.byte(), "feature_map": average_patches(pixels)}
    targets = Truth.plain(torch.tensor([[96.0, 48, 144, 112]]), torch.tensor([0]))
    crop = augment_sample(entry, targets, AugmentationSettings(crop=128, colour=0), device)
    assert max(crop.pixels.shape) <= 128
    points = (crop.pixels[..., 0].cpu() > 127).nonzero().flip(1).float()
    boxes = [torch.cat([points.amin(0), points.amax(0) + 1])] if len(points) else []
    assert_close(boxes, list(crop.targets.boxes), atol=1, rtol=0)
    expected = average_patches(crop.pixels)[1:-1, 1:-1, 1:]  # Interpolation clamps at the border.
    assert_close(crop.feature_map[1:-1, 1:-1, 1:], expected, atol=1, rtol=0)


def test_crops_are_padded_to_a_multiple_of_32():
    crops = [
        Crop(torch.ones(16 * h, 16 * w, 3), torch.ones(h, w, 5), None) for h, w in ((3, 2), (2, 5))
    ]
    images, feature_map, mask = collate_crops(crops)
    assert (images.shape, feature_map.shape) == ((2, 64, 96, 3), (2, 4, 6, 5))
    assert torch.equal(mask, images[..., :1] > 0)
    assert torch.equal(mask[:, ::16, ::16], feature_map[..., :1] > 0)
