"""Reading large label files: a table of tags, a table of boxes and a COCO file."""

import argparse
import csv
import json
import random
from pathlib import Path

from harness import get_children_cpu_seconds, print_header, print_row, run_python

CLASSES = [f"class_{index}" for index in range(80)]
BOXES_PER_IMAGE = 8
READ_SCRIPT = (
    "import sys, pathlib, foveate.data.read as r; r.read_dataset(pathlib.Path(sys.argv[1]))"
)


def get_image_name(image_index):
    return f"images/{image_index // 1000:04}/{image_index:07}.jpg"


def create_empty_images(directory, count):
    """Reading labels finds each image but opens none, so links to an empty file are enough."""
    for image_index in range(count):
        path = directory / get_image_name(image_index)
        if image_index % 1000 == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            (empty_file := path).touch()
        elif not path.exists():
            path.hardlink_to(empty_file)


def generate_boxes(count, generator):
    for index in range(count):
        box = [round(generator.uniform(1, 240), 2) for _ in range(4)]
        yield index // BOXES_PER_IMAGE, generator.randrange(len(CLASSES)), box


def write_table(file, header, rows):
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerow(header)
        csv.writer(stream).writerows(rows)


def write_tags(file, count, generator):
    rows = (
        (get_image_name(image_index), "|".join(generator.sample(CLASSES, generator.randrange(4))))
        for image_index in range(count)
    )
    write_table(file, ["image", "tags"], rows)


def write_boxes(file, count, generator):
    rows = (
        (get_image_name(image_index), CLASSES[label], *box)
        for image_index, label, box in generate_boxes(count, generator)
    )
    write_table(file, ["image", "class", "left", "top", "width", "height"], rows)


def write_coco(file, count, generator):
    document = {
        "images": [
            {
                "id": image_index,
                "file_name": get_image_name(image_index),
                "width": 640,
                "height": 480,
            }
            for image_index in range(count // BOXES_PER_IMAGE)
        ],
        "annotations": [
            {"id": index, "image_id": image_index, "category_id": label, "bbox": box, "iscrowd": 0}
            for index, (image_index, label, box) in enumerate(generate_boxes(count, generator))
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(CLASSES)],
    }
    file.write_text(json.dumps(document))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="stores the generated files")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    row_count = arguments.rows
    print_header("file", "rows or boxes", "images", "wall s", "CPU s", "private GB")
    for name, write, image_count in (
        ("tags.csv", write_tags, row_count),
        ("boxes.csv", write_boxes, row_count // BOXES_PER_IMAGE),
        ("coco.json", write_coco, row_count // BOXES_PER_IMAGE),
    ):
        file = arguments.work / str(image_count) / name
        if not file.exists():
            create_empty_images(file.parent, image_count)
            write(file, row_count, random.Random(0))
        cpu_start = get_children_cpu_seconds()
        wall_seconds, peak_gb = run_python("-c", READ_SCRIPT, file)
        cpu_seconds = get_children_cpu_seconds() - cpu_start
        print_row(
            name,
            f"{row_count:,}",
            f"{image_count:,}",
            f"{wall_seconds:.1f}",
            f"{cpu_seconds:.1f}",
            f"{peak_gb:.1f}",
        )


if __name__ == "__main__":
    main()
