"""Cluttered scenes with one small striped subject, whose stripes a glance cannot resolve."""

import random

import numpy as np
from PIL import Image

SCENE_SIZE, SUBJECT_SIZE = (384, 256), 28
CLASS_NAMES = "horizontal", "vertical"
GLIMPSE_SETTINGS = {
    "backbone": {"name": "resnet18.a1_in1k", "sizes": [64], "stride": 8},
    "glimpses": {"glance_sizes": [64], "size": 48, "scales": [0.25], "max_count": 2},
    "glimpses.steps": 30,
    "glimpses.rounds": 1,
    "training": {"epochs": 1, "min_epoch_steps": 20},
}


def draw_scene(name, seed):
    """Return an image, and the center of its subject."""
    generator = random.Random(seed)
    background = Image.frombytes("L", (6, 4), generator.randbytes(24)).resize(SCENE_SIZE)
    pixels = np.array(background.convert("RGB")) // 4 + 96
    left, top = (generator.randrange(length - SUBJECT_SIZE) for length in SCENE_SIZE)
    is_red = np.indices((SUBJECT_SIZE,) * 2)[CLASS_NAMES.index(name)] // 2 % 2
    subject = np.where(is_red[..., None], (255, 0, 0), (255, 255, 0))
    pixels[top : top + SUBJECT_SIZE, left : left + SUBJECT_SIZE] = subject
    return Image.fromarray(pixels), (left + SUBJECT_SIZE / 2, top + SUBJECT_SIZE / 2)


def write_scenes(directory, image_count, first_seed=0):
    """Write a directory for each class."""
    for seed in range(first_seed, first_seed + image_count):
        name = CLASS_NAMES[seed % 2]
        (directory / name).mkdir(parents=True, exist_ok=True)
        draw_scene(name, seed)[0].save(directory / name / f"{seed}.png", compress_level=1)
    return directory
