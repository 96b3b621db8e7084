"""Synthetic detector output that no single NMS threshold can deduplicate, and writers for it.

Objects come in pairs at IoU 0.75, whose boxes both score high. Duplicates lie at IoU 0.6 and score
a little lower, and some objects are also reported under another class.
"""

import json
import random

CATEGORY_NAMES = {90: "kite", 1: "person", 7: "tie"}
IMAGE_SIZE = 1000, 800
DEDUPE_SETTINGS = {
    "training": {"epochs": 3, "batch_size": 8, "learning_rate": 0.01, "small_set": 0}
}


def create_image_boxes(generator):
    """Return the targets as (class, bbox), and the candidates as (class, bbox, score)."""
    targets, candidates = [], []
    for left in generator.sample(range(20, 900, 300), generator.randint(1, 3)):
        top, size = generator.uniform(20, 500), generator.uniform(80, 140)
        box, top_score = [left, top, size, size], generator.uniform(0.6, 0.95)
        label = generator.choice([1, 90])
        targets.append((label, box))
        candidates += [
            (label, box, top_score),
            (label, [left + 1, top, size, size], top_score - 0.1),
        ]
        candidates.append((label, [left, top + size / 4, size, size], top_score - 0.05))
        if generator.random() < 0.5:
            targets.append((label, neighbor := [left + size / 7, top, size, size]))
            candidates.append((label, neighbor, top_score - 0.03))
        if generator.random() < 0.4:
            candidates.append((91 - label, box, top_score - 0.02))
        if generator.random() < 0.4:
            targets.append((7, nested := [left + size / 3, top + size / 3, size / 4, size / 2]))
            candidates.append((7, nested, top_score - 0.1))
    return targets, candidates


def create_coco_documents(image_count, seed=0):
    generator, images, annotations, results = random.Random(seed), [], [], []
    for image_id in range(1, image_count + 1):
        images.append(
            {"id": image_id, "file_name": f"{image_id:04}.jpg", "width": 1000, "height": 800}
        )
        targets, candidates = create_image_boxes(generator)
        for label, box in targets:
            row = {"image_id": image_id, "category_id": label, "bbox": box}
            annotations.append({"id": len(annotations) + 1, "area": box[2] * box[3], **row})
        results += [
            {"image_id": image_id, "category_id": label, "bbox": box, "score": score}
            for label, box, score in candidates
        ]
    categories = [{"id": class_id, "name": name} for class_id, name in CATEGORY_NAMES.items()]
    return {"images": images, "annotations": annotations, "categories": categories}, results


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def write_coco(directory, image_count, seed=0):
    """Return the paths of the ground truth and of the candidates."""
    targets, results = create_coco_documents(image_count, seed)
    return write_json(directory / "truth.json", targets), write_json(
        directory / "raw.json", results
    )


def write_yolo(directory, targets, rows):
    """Write a text file of `rows` for each image. Classes are indexed in the order of their ids."""
    directory.mkdir(parents=True)
    for image in targets["images"]:
        lines = []
        for row in (row for row in rows if row["image_id"] == image["id"]):
            x, y, width, height = (
                v / size for v, size in zip(row["bbox"], IMAGE_SIZE * 2, strict=True)
            )
            values = sorted(CATEGORY_NAMES).index(row["category_id"]), x + width / 2, y + height / 2
            lines.append(" ".join(map(str, (*values, width, height, row.get("score", "")))))
        (directory / image["file_name"]).with_suffix(".txt").write_text("\n".join(lines))
    return directory


def write_voc(directory, targets):
    directory.mkdir(parents=True)
    for image in targets["images"]:
        objects = "".join(
            f"<object><name>{CATEGORY_NAMES[row['category_id']]}</name><bndbox><xmin>{x + 1}</xmin>"
            f"<ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for row in targets["annotations"]
            if row["image_id"] == image["id"]
            for x, y, w, h in [row["bbox"]]
        )
        size = f"<size><width>{image['width']}</width><height>{image['height']}</height></size>"
        text = f"<annotation><filename>{image['file_name']}</filename>{size}{objects}</annotation>"
        (directory / image["file_name"]).with_suffix(".xml").write_text(text)
    return directory
