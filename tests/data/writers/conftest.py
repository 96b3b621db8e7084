import json

import pytest
from PIL import Image


@pytest.fixture
def create_images(tmp_path):
    """Return a function that saves 40x20 images of distinct colours under source/."""

    def create(*names):
        paths = [tmp_path / "source" / name for name in names]
        for index, path in enumerate(paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (40, 20), (20 * index, 0, 0)).save(path)
        return paths

    return create


@pytest.fixture
def coco_source(create_images):
    """A COCO directory with two splits, sparse ids, a crowd box and an empty image."""
    directory = create_images("a.jpg", "b.jpg", "c.jpg")[0].parent
    categories = [{"id": 3, "name": "zebra"}, {"id": 7, "name": "ant"}, {"id": 9, "name": "bee"}]
    documents = {
        "train": (
            {11: "a.jpg", 12: "b.jpg"},
            [(11, 7, [2, 4, 10, 6], 0), (11, 3, [0, 0, 40, 20], 1)],
        ),
        "val": ({11: "c.jpg"}, [(11, 3, [1.5, 2, 8, 8], 0)]),
    }
    for split, (images, rows) in documents.items():
        keys = ("image_id", "category_id", "bbox", "iscrowd")
        document = {
            "images": [
                {"id": image_id, "file_name": name, "width": 40, "height": 20}
                for image_id, name in images.items()
            ],
            "annotations": [dict(zip(keys, row, strict=True)) for row in rows],
            "categories": categories,
        }
        (directory / f"instances_{split}.json").write_text(json.dumps(document))
    return directory
