import weakref

import pytest
import torch
from PIL import Image

import foveate
from foveate.data.image import ImageLoader
from foveate.nn import Survivors
from foveate.tasks.detect.detections import Detections
from foveate.tasks.detect.tiles import list_tile_levels, merge_tiles


def create_detections(*rows):
    """Each row is x1, y1, x2, y2 and a score."""
    table, zeros = torch.tensor(rows).view(-1, 5), torch.zeros(len(rows), dtype=torch.long)
    return Detections.without_attention(Survivors(table[:, :4], table[:, 4], zeros, zeros))


def test_levels_double_the_tile_size_up_to_the_whole_image():
    expected = [[(0, 0, 100, 80), (50, 0, 150, 80)], [(0, 0, 150, 80)]]
    assert list_tile_levels((150, 80), 100) == expected


def test_higher_score_of_two_tiles_is_kept():
    rows = [65, 40, 85, 60, 0.1], [15, 40, 35, 60, 0.9], [65, 40, 85, 60, 0.5]
    merged = merge_tiles((150, 100), 100, map(create_detections, rows))
    assert merged.scores.tolist() == pytest.approx([0.9])
    assert merged.boxes.tolist() == [[65, 40, 85, 60]]


def test_larger_tiles_loose_box_for_a_small_object_is_dropped():
    tight, loose = [60, 30, 94, 64, 0.9], [54, 24, 104, 74, 0.6]
    tiles = create_detections(tight), create_detections(), create_detections(loose)
    assert merge_tiles((170, 100), 100, tiles).scores.tolist() == pytest.approx([0.9])


def test_one_full_resolution_tile_is_in_memory_at_a_time(get_tiny_run, monkeypatch):
    model, load = foveate.load(get_tiny_run("detect").directory), ImageLoader.load
    image, tile_references, live_counts = Image.new("RGB", (200, 150)), [], []

    def record_tile(loader, source, *arguments):
        if source.size != image.size:
            tile_references.append(weakref.ref(source))
            live_counts.append(sum(reference() is not None for reference in tile_references))
        return load(loader, source, *arguments)

    monkeypatch.setattr(ImageLoader, "load", record_tile)
    model.tiled(64).predict(image)
    assert len(live_counts) > 10
    assert max(live_counts) == 1
