"""Accuracy and time of this checkout beside another revision, through the command and the API.

DATA holds voc07-small, bccd, voc07-candidates and cub. No test split is used. Run `speed` on a
quiet machine; `accuracy` resumes from --work.
"""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean, median, stdev

SEEDS = (0, 1, 2)

LATENCY_SCRIPT = """
import statistics, sys, time
from pathlib import Path
import foveate, numpy as np
model, times = foveate.load(sys.argv[1]), []
starts = np.random.default_rng(0).normal(0, 8, (60, 100, 2)) + 40 * (np.arange(100) % 10)[:, None]
calls = [(model.predict, path) for path in sorted(Path(sys.argv[2]).rglob("*.jpg"))[:12]]
if callable(model):
    scores = np.linspace(0.05, 0.95, 100)
    calls = [(model, np.hstack([x, x + 90]), scores, np.ones(100, int)) for x in starts] * 5
for function, *arguments in calls:
    start = time.perf_counter()
    function(*arguments)
    times.append(time.perf_counter() - start)
print(statistics.median(times))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["accuracy", "speed"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--baseline", type=Path, required=True, help="the other revision's src/")
    parser.add_argument("--only", nargs="+", help="the names of some cases or revisions")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    sources = {"baseline": arguments.baseline, "current": Path(__file__).parents[1] / "src"}
    revisions = {name: Revision(path, arguments.work / name) for name, path in sources.items()}
    subsets = arguments.work / "subsets"
    if not subsets.exists():
        write_subsets(arguments.data, subsets)
    if arguments.measure == "accuracy":
        cases = list_accuracy_cases(arguments.data, subsets)
        compare_accuracy(
            select_items(revisions, arguments.only), select_items(cases, arguments.only)
        )
    else:
        cases = select_items(list_speed_cases(subsets), arguments.only)
        compare_speed(revisions, cases, arguments.repeats)


class Revision:
    def __init__(self, source, directory):
        self.directory, self.cache = directory, directory / "cache"
        self.environment = os.environ | {"PYTHONPATH": str(source.absolute())}
        directory.mkdir(parents=True, exist_ok=True)

    def run_python(self, *arguments):
        environment = self.environment | {"FOVEATE_CACHE": str(self.cache)}
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"{command} failed:\n{result.stderr}")
        return result.stdout

    def run_command(self, *arguments):
        return self.run_python("-m", "foveate", *arguments)

    def time_command(self, *arguments, cold=False):
        if cold:
            shutil.rmtree(self.cache, ignore_errors=True)
        start = time.perf_counter()
        self.run_command(*arguments)
        return time.perf_counter() - start


def list_accuracy_cases(data, subsets):
    """Return the training arguments, the evaluation arguments and the metric's key, by name."""
    voc, bccd = data / "voc07-small", data / "bccd"
    episodes = ["--way", 50, "--shot", 1, "--episodes", 200]
    return {
        "tag": (["tag", voc], [voc, "--split", "val"], "mAP"),
        "detect": (
            ["detect", bccd, "--split", "train", "--preset", "fast"],
            [bccd, "--split", "val"],
            "AP",
        ),
        "dedupe": (
            ["dedupe", *get_candidates(subsets, "train")],
            get_candidates(subsets, "val"),
            "AP",
        ),
        "classify": (
            ["classify", subsets / "cub-base", "--set", "policy.examples=450"],
            [subsets / "cub-val", *episodes],
            "accuracy",
        ),
    }


def compare_accuracy(revisions, cases):
    print("| case | metric | revision | by seed | mean ± std |\n| --- | --- | --- | --- | --- |")
    for case, (training, evaluation, key) in cases.items():
        for name, revision in revisions.items():
            values = []
            for seed in SEEDS:
                model = revision.directory / f"{case}-{seed}"
                if not (path := model.with_suffix(".json")).exists():
                    revision.run_command(
                        "train",
                        *training,
                        "--seed",
                        seed,
                        "--out",
                        model,
                        "--resume",
                        "--no-report",
                    )
                    path.write_text(revision.run_command("eval", model, *evaluation, "--json"))
                values.append(100 * json.loads(path.read_text())[key])
            by_seed = ", ".join(f"{value:.2f}" for value in values)
            summary = f"{mean(values):.2f} ± {stdev(values):.2f}"
            print(f"| {case} | {key} | {name} | {by_seed} | {summary} |", flush=True)


def list_speed_cases(subsets):
    """Return the task, its data, its training options and the input of `predict`, by name."""
    brief = ["--set", "training.epochs=2", "--set", "refit_epochs=1"]
    bccd, candidates = [subsets / "bccd"], get_candidates(subsets, "small")
    return {
        "tag": ("tag", [subsets / "voc"], [], subsets / "voc" / "JPEGImages"),
        "classify": ("classify", [subsets / "cub-small"], [], subsets / "cub-small"),
        "detect": ("detect", bccd, brief, subsets / "bccd" / "JPEGImages"),
        "detect-fast": (
            "detect",
            bccd,
            [*brief, "--preset", "fast"],
            subsets / "bccd" / "JPEGImages",
        ),
        "dedupe": (
            "dedupe",
            candidates,
            ["--set", "removal.method=network", "--set", "training.small_set=0"],
            None,
        ),
    }


def measure_paths(revision, task, data, options, images):
    """Return the seconds of each path. Cold means an empty feature cache."""
    revision.cache, model = revision.directory / "speed-cache", revision.directory / "speed-model"
    train = ["train", task, *data, *options, "--out", model, "--overwrite", "--no-report"]
    predict = ["predict", model, *([images] if images else data[1:]), "--json"]
    seconds = {"train, cold": revision.time_command(*train, cold=True)}
    if images:
        seconds["train, warm"] = revision.time_command(*train)
        one = ["predict", model, min(images.rglob("*.jpg"))]
        seconds["predict one image, cold"] = revision.time_command(*one, cold=True)
        seconds["predict one image, warm"] = revision.time_command(*one)
    seconds["predict all"] = revision.time_command(*predict)
    seconds["eval, cold"] = revision.time_command("eval", model, *data)
    if images:
        seconds["eval, warm"] = revision.time_command("eval", model, *data)
    seconds["one call in Python"] = float(revision.run_python("-c", LATENCY_SCRIPT, model, images))
    if task == "detect" and "fast" not in options:  # 0.1.0 exports it with the removed torch.jit.
        return seconds
    onnx = ["export", model, "--out", model.with_suffix(".onnx"), "--overwrite"]
    return seconds | {"export": revision.time_command(*onnx)}


def compare_speed(revisions, cases, repeats):
    print("| case | path | baseline, s | current, s | ratio |\n| --- | --- | --- | --- | --- |")
    for case, arguments in cases.items():
        runs = [[measure_paths(x, *arguments) for x in revisions.values()] for _ in range(repeats)]
        for path in runs[0][0]:
            old, new = (median(run[index][path] for run in runs) for index in (0, 1))
            print(f"| {case} | {path} | {old:.3g} | {new:.3g} | {new / old:.2f} |", flush=True)


def select_items(items, names):
    return {name: item for name, item in items.items() if name in (names or ())} or items


def get_candidates(subsets, name):
    return [subsets / f"{name}-targets.json", "--candidates", subsets / f"{name}-candidates.json"]


def write_subsets(data, subsets):
    for source, name, count in (("voc07-small", "voc", 48), ("bccd", "bccd", 12)):
        for path in sorted((data / source / "Annotations").glob("*.xml"))[:count]:
            image = data / source / "JPEGImages" / f"{path.stem}.jpg"
            copy_files([path], subsets / name / "Annotations")
            copy_files([image], subsets / name / "JPEGImages")
    # CUB's odd classes are the base classes, and those of 2 mod 4 the validation classes.
    classes = sorted((data / "cub" / "train").iterdir())
    for name, directories, count in (
        ("cub-base", classes[0::4], 16),
        ("cub-val", classes[1::4], 16),
        ("cub-small", classes[0:32:4], 6),
    ):
        for directory in directories:
            copy_files(sorted(directory.iterdir())[:count], subsets / name / directory.name)
    targets, candidates = (
        json.loads(gzip.decompress((data / f"voc07-candidates/trainval-{x}.json.gz").read_bytes()))
        for x in ("truth", "candidates")
    )
    for name, start, end in (("train", 0, 1500), ("val", 1500, 3500), ("small", 0, 400)):
        images = targets["images"][start:end]
        ids = {image["id"] for image in images}
        boxes, rows = (
            [x for x in rows if x["image_id"] in ids]
            for rows in (targets["annotations"], candidates)
        )
        targets_path, _, candidates_path = get_candidates(subsets, name)
        targets_path.write_text(json.dumps(targets | {"images": images, "annotations": boxes}))
        candidates_path.write_text(json.dumps(rows))


def copy_files(paths, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        shutil.copyfile(path, directory / path.name)


if __name__ == "__main__":
    main()
