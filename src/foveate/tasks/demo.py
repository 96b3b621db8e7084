"""Synthetic labeled images for the demos, composed from public-domain photos."""

import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageOps

from foveate.data.sample_photos import load_sample_photo

_IMAGE_SIZE, _TEST_COUNT = 320, 24
_BACKGROUNDS = ("grass", "gravel", "brick")
_OBJECTS = {  # By class name: the photo's name, and the object's square box in that photo.
    "astronaut": ("astronaut", (40, 10, 400, 370)),
    "cat": ("chelsea", (90, 0, 390, 300)),
    "coffee": ("coffee", (90, 0, 490, 400)),
    "rocket": ("rocket", (170, 115, 480, 425)),
}


class DemoData(NamedTuple):
    """The training and test data, and keyword arguments for `train` and for `evaluate`."""

    training: Path
    test: Path
    training_options: Mapping[str, Any] = {}
    test_options: Mapping[str, Any] = {}


def write_splits(
    directory: Path, training_count: int, object_counts: Sequence[int] = (1, 2, 3, 4)
) -> tuple[Path, Path]:
    """Write train/ and test/ under `directory`, and return the paths of their COCO files.

    The number of objects in each image is sampled from `object_counts`.
    """
    training = _write_split(directory / "train", training_count, object_counts)
    return training, _write_split(directory / "test", _TEST_COUNT, object_counts)


def _write_split(directory: Path, image_count: int, object_counts: Sequence[int]) -> Path:
    rng, images, annotations = random.Random(directory.name), [], []
    textures = [load_sample_photo(name) for name in _BACKGROUNDS]
    crops = [load_sample_photo(name).crop(box) for name, box in _OBJECTS.values()]
    size_fields = {"width": _IMAGE_SIZE, "height": _IMAGE_SIZE}
    directory.mkdir(parents=True, exist_ok=True)
    for image_id in range(image_count):
        image = _create_background(rng.choice(textures), rng)
        object_count = rng.choice(object_counts)
        labels, quadrants = (rng.sample(range(4), object_count) for _ in range(2))
        for label, quadrant in zip(labels, quadrants, strict=True):
            box = _paste_object(image, crops[label], quadrant, rng)
            annotations.append({"image_id": image_id, "category_id": label, "bbox": box})
        images.append({"id": image_id, "file_name": f"{image_id}.jpg", **size_fields})
        image.save(directory / f"{image_id}.jpg", quality=92)
    categories = [{"id": label, "name": name} for label, name in enumerate(_OBJECTS)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "labels.json").write_text(json.dumps(coco))
    return directory / "labels.json"


def _create_background(texture: Image.Image, rng: random.Random) -> Image.Image:
    left, top = (rng.randrange(length - _IMAGE_SIZE) for length in texture.size)
    tint = tuple(rng.randrange(140, 256) for _ in range(3))
    crop = texture.crop((left, top, left + _IMAGE_SIZE, top + _IMAGE_SIZE)).convert("L")
    return ImageOps.colorize(crop, "black", tint)


def _paste_object(
    image: Image.Image, crop: Image.Image, quadrant: int, rng: random.Random
) -> list[int]:
    """Paste `crop` as a disc at a random position in `quadrant`, and return its xywh box."""
    quadrant_size = _IMAGE_SIZE // 2
    size = rng.randrange(quadrant_size // 2, quadrant_size - 10)
    mask = Image.new("L", (size, size))
    ImageDraw.Draw(mask).ellipse((0, 0, size, size), 255)
    max_offset = quadrant_size - size
    x, y = (quadrant_size * index + rng.randrange(max_offset) for index in divmod(quadrant, 2))
    image.paste(crop.resize((size, size)).rotate(rng.uniform(-25, 25)), (x, y), mask)
    return [x, y, size, size]
