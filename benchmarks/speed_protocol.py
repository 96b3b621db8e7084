"""How `speed.py` times a contender. Each runs in a process of its own, without the others' imports.

A contender's script passes `run_contender` a function that takes the variant and the device. It
returns a `Contender`, or raises if this machine cannot run the variant.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

CORE_COUNT = int(os.environ.get("THREADS") or os.cpu_count())
REPEAT_COUNT = 3


class Contender(NamedTuple):
    """Both functions go from files to results on the host.

    Attributes:
        predict_stream: Takes a list of paths, and each of `options` as a keyword argument.
        options: The values to try, by name.
    """

    predict_image: Callable
    predict_stream: Callable
    options: dict


def list_loader_options(device):
    """Return the batch sizes and decoder counts that a rival may choose from."""
    if device == "cpu":
        batch_sizes = [1, 4 * CORE_COUNT]
        return {"batch_size": batch_sizes, "worker_count": sorted({0, CORE_COUNT // 2})}
    return {"batch_size": [64, 256], "worker_count": sorted({CORE_COUNT // 2, CORE_COUNT})}


def measure_seconds(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def select_options(contender, paths):
    """Return the fastest combination of options. The first run of each warms it up."""
    names, values = contender.options.keys(), contender.options.values()
    candidates = [dict(zip(names, x, strict=True)) for x in product(*values)]

    def measure_candidate(options):
        contender.predict_stream(paths, **options)
        return measure_seconds(contender.predict_stream, paths, **options)

    return min(candidates, key=measure_candidate)


def run_contender(create_contender):
    """Read VARIANT DEVICE WORKLOADS_JSON OUTPUT_JSON, and write the median seconds per image."""
    variant, device, workloads_path, output_path = sys.argv[1:]
    workloads = json.loads(Path(workloads_path).read_text())
    first_paths = next(iter(workloads.values()))
    try:
        contender = create_contender(variant, device)
        contender.predict_image(first_paths[0])
    except Exception as error:  # A missing package or compiler, or an unsupported device.
        print(f"{variant} is skipped: {error!r}"[:200], file=sys.stderr)
        Path(output_path).write_text("null")
        return
    options, seconds = select_options(contender, first_paths), {}
    for name, paths in workloads.items():
        stream_seconds = [
            measure_seconds(contender.predict_stream, paths, **options) for _ in range(REPEAT_COUNT)
        ]
        seconds[f"{name}, a stream"] = median(stream_seconds) / len(paths)
        latencies = [measure_seconds(contender.predict_image, path) for path in paths[:15]]
        seconds[f"{name}, one image"] = median(latencies)
    Path(output_path).write_text(json.dumps({"seconds": seconds, "options": options}))
