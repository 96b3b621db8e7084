"""A trained deduper against ensemble-boxes' Soft-NMS, on a whole file and on single images.

With --scaling: its CPU time on one image of 2,000 candidates and on one of 20,000.
"""

import gzip
import json
import math
import sys
import time
import timeit
import warnings
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

SIGMA, MIN_SCORE = 0.3, 0.001
CANDIDATE_COUNTS = 2000, 20_000
VOC_IMAGE_SIZE = 500


def read_test_images(data):
    """Yield each test image's id, size, boxes, scores and labels."""
    ground_truth, candidates = (
        json.loads(gzip.decompress((data / f"test-{name}.json.gz").read_bytes()))
        for name in ("truth", "candidates")
    )
    rows = defaultdict(list)
    for row in candidates:
        rows[row["image_id"]].append([*row["bbox"], row["score"], row["category_id"]])
    for image in ground_truth["images"]:
        if len(table := np.array(rows[image["id"]])):
            table[:, 2:4] += table[:, :2]
            size = np.array([image["width"], image["height"]] * 2)
            yield image["id"], size, table[:, :4], table[:, 4], table[:, 5].astype(int)


def run_soft_nms(size, boxes, scores, labels):
    from ensemble_boxes import soft_nms

    kept, *rest = soft_nms(
        [(boxes / size).clip(0, 1)], [scores], [labels], sigma=SIGMA, thresh=MIN_SCORE
    )
    return kept * size, *rest


def write_soft_nms_results(data, out):
    results = [
        {"image_id": image_id, "category_id": label, "bbox": [x, y, u - x, v - y], "score": score}
        for image_id, *image in read_test_images(data)
        for (x, y, u, v), score, label in zip(
            *(a.tolist() for a in run_soft_nms(*image)), strict=True
        )
    ]
    out.write_text(json.dumps(results))


def create_random_scene(count, extent):
    """Return `count` boxes of one class, whose corners lie within `extent` pixels."""
    generator = np.random.default_rng(0)
    corners, sizes = generator.uniform(0, extent, (count, 2)), generator.uniform(50, 70, (count, 2))
    return np.hstack([corners, corners + sizes]), generator.random(count), np.ones(count, int)


def create_voc_scene(images, count, extent=None):
    """Return `count` candidates of `images`, in a grid or at random offsets within `extent`."""
    image_count = 1 + np.searchsorted(np.cumsum([len(image[1]) for image in images]), count)
    if extent:
        offsets = np.random.default_rng(0).uniform(0, extent, (image_count, 2))
    else:
        column_count = math.ceil(math.sqrt(image_count))
        offsets = VOC_IMAGE_SIZE * np.column_stack(divmod(np.arange(image_count), column_count))
    shifted_images = [
        (boxes + np.tile(offset, 2), *rest)
        for (boxes, *rest), offset in zip(images, offsets, strict=False)
    ]
    return [np.concatenate(field)[:count] for field in zip(*shifted_images, strict=True)]


def write_dense_candidates(path, extent):
    """Write 10,000 candidates in one image, whose corners lie within `extent` pixels."""
    boxes, scores, _ = create_random_scene(10_000, extent)
    rows = [
        {"image_id": 1, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for (x1, y1, x2, y2), score in zip(boxes.tolist(), scores.tolist(), strict=True)
    ]
    path.write_text(json.dumps(rows))
    return path


def measure_alternately(function, scenes, repeat_count):
    """Return the median CPU seconds of `function` on each scene, which take turns."""
    seconds = [
        [
            timeit.timeit(partial(function, scene), timer=time.process_time, number=1)
            for scene in scenes
        ]
        for _ in range(repeat_count)
    ]
    return np.median(seconds, axis=0)


def measure_scaling(model, data, work, repeat_count):
    from harness import print_header, print_row

    import foveate
    from foveate.onnx_export.onnx_file import OnnxFile

    images = [image[2:] for image in read_test_images(data)]
    scene_factories = {
        "VOC, constant density": partial(create_voc_scene, images),
        "VOC, within 4,000 px": partial(create_voc_scene, images, extent=4000),
        "random, within 3,000 px": partial(create_random_scene, extent=3000),
        "random, within 1,000 px": partial(create_random_scene, extent=1000),
    }
    print_header("method", "scene", "runtime", *(f"{n} (s)" for n in CANDIDATE_COUNTS), "ratio")
    for method in ("network", "nms", "voting"):
        variant = replace(
            model,
            network=model.network if method == "network" else None,
            nms_comparison=replace(model.nms_comparison, selected_method=method),
        )
        foveate.export(variant, path := work / f"{method}.onnx", overwrite=True)
        runtimes = {"Python": lambda scene, m=variant: m(**scene), "ONNX": OnnxFile(path).run}
        for scene_name, create_scene in scene_factories.items():
            scenes = [
                {"boxes": np.float32(boxes), "scores": np.float32(scores), "labels": labels}
                for boxes, scores, labels in map(create_scene, CANDIDATE_COUNTS)
            ]
            for runtime, function in runtimes.items():
                function(scenes[0])  # The first call allocates memory.
                small, large = measure_alternately(function, scenes, repeat_count)
                figures = f"{small:.3f}", f"{large:.2f}", f"{large / small:.1f}"
                print_row(method, scene_name, runtime, *figures)


def main():
    from harness import (
        create_argument_parser,
        measure_seconds,
        print_header,
        print_row,
        run_command,
        run_python,
    )
    from pydantic_core import to_json

    import foveate

    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", default="voc-5011", help="a model in the work directory")
    parser.add_argument("--scaling", action="store_true", help="measure ten times the candidates")
    parser.add_argument("--repeats", type=int, default=3, help="the runs of each size")
    arguments = parser.parse_args()
    data, directory, out = (
        arguments.data,
        arguments.work / arguments.model,
        arguments.work / "kept.json",
    )
    candidates, image_list = data / "test-candidates.json.gz", data / "test-truth.json.gz"
    model = foveate.load(directory, device="cpu")
    if arguments.scaling:
        measure_scaling(model, data, arguments.work, arguments.repeats)
        return

    images = [image[1:] for image in read_test_images(data)][:1000]
    run_soft_nms(*images[0]), model(*images[0][1:])  # The baseline compiles on its first call.
    latencies = np.array(
        [
            [
                measure_seconds(lambda p=p: model(*p[1:])),
                measure_seconds(lambda p=p: run_soft_nms(*p)),
            ]
            for p in images
        ]
    )
    timings = {
        "one call, mean (ms)": 1000 * latencies.mean(0),
        "one call, median (ms)": 1000 * np.median(latencies, 0),
        "file to file, in Python (s)": [
            measure_seconds(
                lambda: out.write_bytes(
                    to_json(model.predict_candidates(candidates, image_list, threshold=0))
                )
            ),
            measure_seconds(lambda: write_soft_nms_results(data, out)),
        ],
        "file to file, as a command (s)": [
            run_command(
                "predict",
                directory,
                "--candidates",
                candidates,
                "--images",
                image_list,
                "--out",
                out,
                "--overwrite",
            )[0],
            run_python(__file__, "--baseline", data, out)[0],
        ],
    }
    print_header("", "Foveate", "ensemble-boxes", "ratio")
    for name, (seconds, baseline_seconds) in timings.items():
        print_row(
            name, f"{seconds:.2f}", f"{baseline_seconds:.2f}", f"{baseline_seconds / seconds:.2f}"
        )

    print_header("10,000 candidates", "seconds", "peak private GB")
    for name, extent in (("on one object", 20), ("all over a large image", 3000)):
        file = write_dense_candidates(arguments.work / "crowded.json", extent)
        measurements = run_command(
            "predict", directory, "--candidates", file, "--out", out, "--overwrite"
        )
        print_row(name, *(f"{value:.2f}" for value in measurements))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--baseline"]:  # Its own process, which imports nothing of Foveate's.
        from pathlib import Path

        write_soft_nms_results(*map(Path, sys.argv[2:]))
    else:
        main()
