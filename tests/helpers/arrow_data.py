"""Images of left and right arrows, whose labels a horizontal flip would swap."""

import json
import random

from PIL import Image, ImageDraw

RIGHT_ARROW = [(0, 0.35), (0.55, 0.35), (0.55, 0), (1, 0.5), (0.55, 1), (0.55, 0.65), (0, 0.65)]
CLASS_NAMES = "left", "right"


def draw_arrow(image, class_name, box, color):
    x, y, width, height = box
    points = [(u if class_name == "right" else 1 - u, v) for u, v in RIGHT_ARROW]
    ImageDraw.Draw(image).polygon([(x + u * width, y + v * height) for u, v in points], color)


def write_arrows(directory, image_count, seed=0, arrow_count=3, draw=draw_arrow):
    """Write images with arrows of random colors and positions, and return their COCO file."""
    generator, images, annotations = random.Random(seed), [], []
    directory.mkdir(parents=True)
    for index in range(image_count):
        image = Image.new("RGB", (128, 128), (128, 128, 128))
        for quadrant in generator.sample(range(4), arrow_count):
            size, class_index = generator.randint(36, 56), generator.randrange(2)
            x, y = (64 * cell + generator.randrange(64 - size) for cell in divmod(quadrant, 2))
            box, color = [x, y, size, size], generator.choice(["black", "white", "red", "yellow"])
            draw(image, CLASS_NAMES[class_index], box, color)
            annotations.append({"image_id": index, "category_id": class_index, "bbox": box})
        image.save(directory / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "width": 128, "height": 128})
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "labels.json").write_text(json.dumps(document))
    return directory / "labels.json"
