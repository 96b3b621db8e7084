"""Small image pools of eight domains, none from a test split, and synthetic outlier images."""

import io
import json
import random
from collections import defaultdict
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from foveate.tasks.classify.extractor import crop_box

CLASS_COUNT, IMAGES_PER_CLASS = 20, 12
TEXTURE_SCENES = "agricultural", "beach", "chaparral", "forest", "golfcourse", "river", "runway"


def list_directories(directories, keep=lambda path: True):
    return {
        directory.name: [(path, None) for path in sorted(directory.iterdir()) if keep(path)]
        for directory in sorted(directories)
    }


def list_voc_boxes(root):
    boxes = defaultdict(list)
    for stem in (root / "ImageSets/Main/trainval.txt").read_text().split()[:1500]:
        objects = ElementTree.parse(root / f"Annotations/{stem}.xml").findall("object")
        # One box for each class and image, so that support and query never share an image.
        for name, node in {node.findtext("name"): node for node in objects}.items():
            box = [float(node.findtext(f"bndbox/{k}")) for k in ("xmin", "ymin", "xmax", "ymax")]
            if node.findtext("difficult") != "1" and box[2] > box[0]:
                boxes[name].append((root / f"JPEGImages/{stem}.jpg", box))
    return boxes


def list_sign_boxes(root):
    boxes = defaultdict(list)
    for index, signs in json.loads((root / "gt.json").read_text()).items():
        if int(index) < 600:
            for name, sign in {str(sign["objectId"]): sign for sign in signs}.items():
                box = [sign[key] for key in ("left", "top", "right", "bottom")]
                boxes[name].append((root / f"images/{int(index):05}.jpg", box))
    return boxes


def load_pools(root, bccd_root):
    """Yield each domain's name, its images, and their class indices."""
    scenes = list_directories((root / "ucmerced/Images").iterdir(), lambda p: p.stem[-2:] < "80")
    base_birds = (path for path in (root / "cub/train").iterdir() if int(path.name[:3]) % 2)
    center = 80, 80, 176, 176
    sources = {
        "cub": list_directories(base_birds),
        "ucmerced": scenes,
        "cifar100": list_directories((root / "cifar100/train").iterdir()),
        "miniimagenet": list_directories((root / "miniimagenet/train").iterdir()),
        "voc07": list_voc_boxes(root / "voc07"),
        "gtsdb": list_sign_boxes(root / "gtsdb"),
        "bccd": list_voc_boxes(bccd_root),
        "textures": {name: [(path, center) for path, _ in scenes[name]] for name in TEXTURE_SCENES},
    }
    for domain, classes in sources.items():
        generator = random.Random(0)
        names = sorted(name for name, items in classes.items() if len(items) >= IMAGES_PER_CLASS)
        # A domain with few classes supplies the episodes with 20 shots.
        image_count = IMAGES_PER_CLASS if len(names) > 10 else 30
        images, labels = [], []
        for label, name in enumerate(generator.sample(names, min(CLASS_COUNT, len(names)))):
            for path, box in generator.sample(classes[name], image_count):
                image = Image.open(path).convert("L" if domain == "textures" else "RGB")
                images.append((crop_box(image, box, 0.1) if box else image).convert("RGB"))
                labels.append(label)
        yield domain, images, labels


def load_many_class_pool(root):
    """Return four images of each of CIFAR-100's classes, and their class indices."""
    generator, classes = random.Random(1), list_directories((root / "cifar100/train").iterdir())
    paths = [path for items in classes.values() for path, _ in generator.sample(items, 4)]
    return [Image.open(path).convert("RGB") for path in paths], [i // 4 for i in range(len(paths))]


def generate_outliers(count, seed):
    """Return `count` noise images and `count` blank images, of random sizes and colors."""
    generator, outliers = np.random.default_rng(seed), {"noise": [], "blank": []}
    for index in range(count):
        height, width = generator.choice([32, 64, 128, 200, 256, 400]) * np.array(
            [1, 1 + index % 3 / 4]
        )
        shape = int(height), int(width), generator.choice([1, 3])
        if index % 2:
            noise = generator.uniform(0, 256, shape)
        else:
            noise = generator.normal(generator.uniform(90, 160), generator.uniform(20, 80), shape)
        color = (0, 255)[index] if index < 2 else generator.uniform(0, 256, shape[2])
        for kind, values in (("noise", noise), ("blank", color)):
            pixels = np.broadcast_to(np.clip(values, 0, 255), (*shape[:2], 3)).astype(np.uint8)
            file = io.BytesIO()
            Image.fromarray(pixels).save(file, "JPEG" if index % 5 == 4 else "PNG")
            outliers[kind].append(Image.open(file).convert("RGB"))
    return outliers
