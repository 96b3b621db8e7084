from pathlib import Path

import pytest

from foveate.data.dataset import Box, Dataset, Sample
from foveate.tasks.detect import DETECT
from foveate.tasks.detect.planning import resolve_sizes


def plan_settings(object_size, object_count, image_size=1000, **overrides):
    boxes = (Box("a", (0, 0, object_size, object_size)),) * object_count
    sample = Sample(Path("a.jpg"), boxes=boxes, size=(image_size, image_size))
    settings = DETECT.resolve_settings("default", overrides)
    return resolve_sizes(settings, Dataset(Path(), "COCO", ("a",), (sample,)))


@pytest.mark.parametrize(
    ("side", "object_count", "size", "proposal_count"),
    [(400, 2, 384, 128), (40, 100, 800, 300), (12, 500, 1152, 1500), (2, 2000, 1536, 3000)],
)
def test_size_and_proposal_count_of_a_single_pass(side, object_count, size, proposal_count):
    settings = plan_settings(side, object_count, glimpses={"mode": "never"})
    assert (settings.backbone.sizes, settings.proposals.count) == ((size,), proposal_count)


@pytest.mark.parametrize(("image_size", "object_size"), [(1000, 24), (3000, 16), (4000, 60)])
def test_small_objects_get_windows_that_resolve_them(image_size, object_size):
    settings = plan_settings(object_size, 3, image_size)
    [glance_size], layout = settings.backbone.sizes, settings.glimpses.get_layout()
    size_in_window = object_size * glance_size * layout.reduction / image_size
    assert size_in_window == pytest.approx(min(object_size, 32), rel=0.1)
    assert glance_size <= 896 and size_in_window < layout.overlap * layout.window_size


@pytest.mark.parametrize(
    "options", [{"object_size": 100}, {"image_size": 640}, {"backbone": {"sizes": [512]}}]
)
def test_large_objects_small_images_and_a_given_size_get_a_single_pass(options):
    settings = plan_settings(**{"object_size": 24, "object_count": 3} | options)
    assert settings.glimpses.get_layout() is None
