"""Class directories of shapes on noisy backgrounds, and settings that train in seconds."""

import random

import numpy as np
from PIL import Image, ImageDraw

COLORS = "red", "blue", "yellow", "lime", "magenta", "cyan"
CLASS_NAMES = [f"{color} {shape}" for shape in ("disc", "bar") for color in COLORS]
CLASSIFY_SETTINGS = {
    "backbone": {"name": "resnet18.a1_in1k", "sizes": [64]},
    "attention.glance_size": 64,
}
SHORT_TRAINING_SETTINGS = {
    "episodes.per_epoch": 3,
    "training": {"epochs": 2, "min_epoch_steps": 1, "batch_size": 16},
}


def draw_class_image(class_name, generator):
    noise = np.random.default_rng(generator.randrange(2**32)).integers(118, 138, (72, 96, 3))
    image, (color, shape) = Image.fromarray(noise.astype(np.uint8)), class_name.split()
    x, y, canvas = generator.randint(20, 36), generator.randint(10, 22), ImageDraw.Draw(image)
    if shape == "disc":
        canvas.ellipse((x, y, x + 40, y + 40), color)
    else:
        canvas.rectangle((x - 15, y + 14, x + 55, y + 26), color)
    return image


def write_classify_dataset(directory, counts, seed=0):
    """`counts` maps each class name to its index of images."""
    generator = random.Random(seed)
    for class_name, count in counts.items():
        (directory / class_name).mkdir(parents=True)
        for index in range(count):
            draw_class_image(class_name, generator).save(directory / class_name / f"{index}.png")
    return directory
