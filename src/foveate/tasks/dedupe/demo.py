"""The demo of duplicate removal, with the raw boxes of a simulated detector."""

import json
import random
from pathlib import Path

from foveate.tasks.demo import DemoData, write_splits


def write_demo(directory: Path) -> DemoData:
    splits = write_splits(directory, 150)
    return DemoData(*splits, *({"candidates": _write_candidates(path)} for path in splits))


def _write_candidates(labels_path: Path) -> Path:
    """Write several jittered boxes for each object, some of them with a random class."""
    generator, rows = random.Random(labels_path.parent.name), []
    for target in json.loads(labels_path.read_text())["annotations"]:
        for _ in range(generator.randint(4, 12)):
            jitter, is_random_class = generator.uniform(0.02, 0.12), generator.random() < 0.15
            std = jitter * target["bbox"][2]
            box = [value + generator.gauss(0, std) for value in target["bbox"]]
            label = generator.randrange(4) if is_random_class else target["category_id"]
            score = generator.uniform(0.5, 1) - 2 * jitter
            rows.append(target | {"category_id": label, "bbox": box, "score": score})
    path = labels_path.parents[1] / f"{labels_path.parent.name}-candidates.json"
    path.write_text(json.dumps(rows))
    return path
