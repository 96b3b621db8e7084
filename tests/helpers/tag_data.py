"""Small images of a red square and a blue disc, and tagger settings that train in seconds."""

import random

from PIL import Image, ImageDraw

WIDTH, HEIGHT, SHAPE_SIZE = 160, 120, 36
BACKGROUND = (128, 128, 128)
NEW_SHAPES = {
    "triangle": ("lime", [(0, 1), (1, 1), (0.5, 0)]),
    "diamond": ("yellow", [(0, 0.5), (0.5, 1), (1, 0.5), (0.5, 0)]),
}
TAG_SETTINGS = {
    "backbone": {"name": "resnet18.a1_in1k", "sizes": [96], "stride": 8},
    "training": {"epochs": 4, "min_epoch_steps": 12, "batch_size": 16, "learning_rate": 0.01},
}
TINY_TAG_SETTINGS = {
    "backbone": {"name": "resnet18.a1_in1k", "sizes": [32], "stride": 8},
    "training": {"epochs": 2, "min_epoch_steps": 1, "batch_size": 16},
}


def draw_tag_image(square=None, disc=None):
    """Return an image with each shape's top left corner at the given point."""
    image = Image.new("RGB", (WIDTH, HEIGHT), BACKGROUND)
    canvas = ImageDraw.Draw(image)
    for draw_shape, corner, color in (
        (canvas.rectangle, square, "red"),
        (canvas.ellipse, disc, "blue"),
    ):
        if corner:
            draw_shape((*corner, corner[0] + SHAPE_SIZE, corner[1] + SHAPE_SIZE), color)
    return image


def write_tag_dataset(directory, image_count, seed=0):
    """Write images with no shape, either or both, and return their CSV file."""
    generator, rows = random.Random(seed), ["image,tags"]
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(image_count):
        x_offsets = generator.sample([0, WIDTH // 2], 2)
        corners = {
            name: (left + generator.randrange(1, 42), generator.randrange(1, HEIGHT - SHAPE_SIZE))
            for bit, name, left in zip((1, 2), ("square", "disc"), x_offsets, strict=True)
            if index & bit
        }
        draw_tag_image(**corners).save(directory / f"{index:03}.png")
        rows.append(f"{index:03}.png,{'|'.join(corners)}")
    (directory / "labels.csv").write_text("\n".join(rows) + "\n")
    return directory / "labels.csv"


def draw_new_tag_image(name, seed):
    """Return a square, a disc or neither, beside a shape of NEW_SHAPES, and that shape's box."""
    generator = random.Random(seed)
    left, other_left = (
        x + generator.randrange(1, 42) for x in generator.sample([0, WIDTH // 2], 2)
    )
    top, other_top = (generator.randrange(1, HEIGHT - SHAPE_SIZE) for _ in range(2))
    other_name = (None, "square", "disc")[seed % 3]
    image = draw_tag_image(**{other_name: (other_left, other_top)} if other_name else {})
    color, vertices = NEW_SHAPES[name]
    points = [(left + x * SHAPE_SIZE, top + y * SHAPE_SIZE) for x, y in vertices]
    ImageDraw.Draw(image).polygon(points, color)
    return image, (left, top, left + SHAPE_SIZE, top + SHAPE_SIZE)


def write_new_tags(directory, names, image_count):
    """Write a class directory for each of `names`."""
    for name in names:
        (directory / name).mkdir(parents=True)
        for seed in range(image_count):
            draw_new_tag_image(name, seed)[0].save(directory / name / f"{seed}.png")
    return directory
