"""Small images of red squares and blue discs with their boxes, and detector settings for them."""

import json
import random

import torch
from PIL import Image, ImageDraw
from torchvision.ops import box_iou

CATEGORY_IDS = {"square": 7, "disc": 3}
DETECT_SETTINGS = {
    "refit_epochs": 1,
    "backbone": {"name": "resnet18.a1_in1k", "sizes": [128]},
    "proposals.count": 24,
    "head.width": 64,
    "training": {"epochs": 6, "min_epoch_steps": 1, "validation_share": 0.1},
}
TINY_DETECT_SETTINGS = DETECT_SETTINGS | {"backbone.sizes": [64], "training.epochs": 1}
LARGE_SCENE_SIZE = 512, 384
SMALL_OBJECT_SETTINGS = DETECT_SETTINGS | {
    "backbone.sizes": [112],
    "glimpses": {"mode": "always", "reduction": 4, "size": 128},
    "augmentation.crop": 96,
    "proposals.count": 12,
}


def draw_objects(objects, size=(160, 120)):
    image = Image.new("RGB", size, (128, 128, 128))
    canvas = ImageDraw.Draw(image)
    for name, (x, y, width, height) in objects:
        right, bottom = x + width - 1, y + height - 1
        if name == "square":
            canvas.rectangle((x, y, right, bottom), "red")
        elif name == "disc":
            canvas.ellipse((x, y, right, bottom), "blue")
        else:
            canvas.polygon([(x, bottom), (right, bottom), (x + width // 2, y)], "yellow")
    return image


def write_detect_dataset(directory, image_count, seed=0):
    """Write landscape and portrait images with up to four objects, and return their COCO file."""
    generator, scenes = random.Random(seed), []
    for index in range(image_count):
        width, height = size = generator.choice([(160, 120), (120, 160)])
        objects = []
        for quadrant in generator.sample(range(4), index % 5):
            box_size = generator.randint(22, 48)
            x = quadrant % 2 * width // 2 + generator.randrange(width // 2 - box_size)
            y = quadrant // 2 * height // 2 + generator.randrange(height // 2 - box_size)
            objects.append((generator.choice(list(CATEGORY_IDS)), [x, y, box_size, box_size]))
        scenes.append((objects, size))
    return write_coco_scenes(directory, scenes)


def write_small_object_dataset(directory, image_count, seed=0):
    """Write scenes with up to three objects that are 4 to 6 px wide in the glance."""
    generator, scenes = random.Random(seed), []
    for index in range(image_count):
        objects = []
        for cell in generator.sample(range(12), index % 4):
            size = generator.randint(16, 24)
            corner = [128 * i + generator.randrange(128 - size) for i in (cell % 4, cell // 4)]
            objects.append((generator.choice(list(CATEGORY_IDS)), [*corner, size, size]))
        scenes.append((objects, LARGE_SCENE_SIZE))
    return write_coco_scenes(directory, scenes)


def write_triangle_dataset(directory, seed=0, image_size=(160, 120), sizes=(32, 48)):
    """Write ten examples of a class to enroll, whose category id is that of the discs."""
    generator, scenes = random.Random(seed), []
    for _ in range(10):
        size = generator.randint(*sizes)
        corner = [generator.randrange(length - size) for length in image_size]
        scenes.append(([("triangle", [*corner, size, size])], image_size))
    return write_coco_scenes(directory, scenes, {"triangle": CATEGORY_IDS["disc"]})


def write_coco_scenes(directory, scenes, category_ids=CATEGORY_IDS):
    """Draw each pair of objects and image size, and return their COCO file."""
    images, annotations = [], []
    directory.mkdir(parents=True, exist_ok=True)
    for index, (objects, (width, height)) in enumerate(scenes):
        draw_objects(objects, (width, height)).save(directory / f"p{index}.png")
        images.append(
            {"id": 100 + index, "file_name": f"p{index}.png", "width": width, "height": height}
        )
        annotations += [
            {"image_id": 100 + index, "category_id": category_ids[name], "bbox": box}
            for name, box in objects
        ]
    categories = [{"id": class_id, "name": name} for name, class_id in category_ids.items()]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "labels.json").write_text(json.dumps(document))
    return directory / "labels.json"


def assert_detects_exactly(result, objects):
    assert sorted(x.name for x in result.objects) == sorted(name for name, _ in objects)
    targets = torch.tensor([[x, y, x + w, y + h] for _, (x, y, w, h) in objects])
    iou, nearest = box_iou(targets, torch.tensor([x.box for x in result.objects])).max(1)
    assert iou.min() > 0.5
    assert [result.objects[index].name for index in nearest] == [name for name, _ in objects]


def assert_same_objects(actual, expected, names):
    """Compare the boxes and scores of two results, for the classes in `names`."""
    for name in names:
        rows = [
            [[*x.box, x.score] for x in r.objects if x.name == name] for r in (actual, expected)
        ]
        assert rows[1]
        torch.testing.assert_close(*map(torch.tensor, rows), atol=1e-4, rtol=1e-5)
