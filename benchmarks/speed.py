"""Every task's speed against its rival at the rival's best, on any machine. Keep the machine idle.

DATA holds the directories voc07, cub, bccd and voc07-candidates. The timed models are trained here
on a few images, since their speed does not depend on the size of the training set.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import dedupe_speed
import numpy as np
import torch
from backbone_baseline import RUNTIMES
from harness import (
    create_argument_parser,
    measure_yolo_seconds,
    print_header,
    print_row,
    read_split_with_candidates,
    read_splits,
    run_command,
    run_python,
)
from PIL import Image
from speed_protocol import measure_seconds

import foveate
from foveate.console import suppress_output

SCRIPT_DIRECTORY = Path(__file__).parent
YOLO_RUNTIMES = ["PyTorch", "ONNX Runtime", "OpenVINO"]
TAG_IMAGE_COUNT, SHORT_RUN_IMAGE_COUNT = 160, 2000
QUICK_TRAINING = {"training.epochs": 1, "training.min_epoch_steps": 1, "glimpses.mode": "never"}
TINY_BACKBONE = {"backbone": "mobilenetv3_small_050.lamb_in1k", "size": 32}
DECODE_SCRIPT = """
import sys, pathlib, PIL.Image
for path in pathlib.Path(sys.argv[1]).rglob("*.jpg"): PIL.Image.open(path).load()
"""


def print_comparison(workload, seconds, rival, rival_seconds, *peak_gbs):
    times = [f"{1000 * s:.3g} ms" if s < 1 else f"{s:.1f} s" for s in (seconds, rival_seconds)]
    memory = ", ".join(f"{peak_gb:.2f}" for peak_gb in peak_gbs)
    print_row(workload, times[0], rival, times[1], f"{rival_seconds / seconds:.2f}", memory)


def measure_interleaved(functions, inputs):
    """Return the seconds of each call, [functions, inputs]. Interleaving cancels machine drift."""
    for function in functions:
        function(inputs[0])
    rows = [[measure_seconds(function, x) for function in functions] for x in inputs]
    return np.array(rows).T


def copy_images(paths, directory):
    directory.mkdir(parents=True)
    return [Path(shutil.copy(path, directory)) for path in paths]


def write_tag_table(samples, directory):
    copy_images([sample.path for sample in samples], directory)
    with (directory / "labels.csv").open("w", newline="") as file:
        rows = ([sample.path.name, "|".join(sample.tags)] for sample in samples)
        csv.writer(file).writerows([["image", "tags"], *rows])
    return directory / "labels.csv"


def write_mosaic(paths, output_path):
    """Write a 12-megapixel image with the detail of a photo."""
    mosaic = Image.new("RGB", (4000, 3000))
    for index, path in enumerate(paths[:48]):
        mosaic.paste(Image.open(path).resize((500, 500)), (index % 8 * 500, index // 8 * 500))
    mosaic.save(output_path, quality=92)
    return output_path


@dataclass
class Benchmark:
    """The command's arguments, and the inputs and models that several parts share."""

    data: Path
    work: Path
    scratch_directory: Path
    device: str
    presets: list[str]
    runtimes: list[str] | None
    stream_length: int
    long_run_length: int
    yolo: Path | None
    detector: Path | None

    @cached_property
    def voc_splits(self):
        return read_splits(self.data / "voc07", "trainval", "test")

    @cached_property
    def class_root(self):
        for directory in sorted((self.data / "cub" / "train").iterdir())[:10]:
            output_directory = self.scratch_directory / "classes" / directory.name
            copy_images(sorted(directory.iterdir())[:5], output_directory)
        return self.scratch_directory / "classes"

    @cached_property
    def small_paths(self):
        paths = [self.scratch_directory / f"small-{index}.jpg" for index in range(48)]
        for source_path, path in zip(self.voc_splits[1].paths, paths, strict=False):
            Image.open(source_path).resize((64, 64)).save(path)
        return paths

    @cached_property
    def workloads_path(self):
        """A JSON file of each workload's paths. Contenders select their options on the first."""
        paths, length = self.voc_splits[1].paths, self.stream_length
        large_path = write_mosaic(paths, self.scratch_directory / "large.jpg")
        workloads = {
            "VOC": list(islice(cycle(paths), length)),
            "64 px": list(islice(cycle(self.small_paths), length)),
            "12 megapixels": [large_path] * max(2, length // 4),
        }
        (path := self.scratch_directory / "workloads.json").write_text(
            json.dumps(workloads, default=str)
        )
        return path

    def train_model(self, task, preset="default", name=None, **options):
        """Return the directory of a quickly trained model, which later runs reuse."""
        if task == "classify":
            data = self.class_root
        else:
            data = self.voc_splits[0].with_samples(self.voc_splits[0].samples[:24])
        directory = self.work / f"{name or task}-{preset}-{self.device}"
        options |= {"preset": preset, "settings": QUICK_TRAINING, "device": self.device}
        foveate.train(task, data, out=directory, resume=True, **options)
        return directory

    def run_contender(self, script, variant, python=sys.executable):
        """Return the `seconds`, `options` and `peak_gb` of a variant, or None if it cannot run."""
        output_path = self.scratch_directory / "result.json"
        arguments = SCRIPT_DIRECTORY / script, variant, self.device, self.workloads_path
        thread_count = str(torch.get_num_threads())
        _, peak_gb = run_python(*arguments, output_path, python=python, THREADS=thread_count)
        result = json.loads(output_path.read_text())
        return result and result | {"peak_gb": peak_gb}

    def compare_with_rival(self, directories, rival, script, runtimes, python=sys.executable):
        """Print each workload of each model, against the runtime that is fastest on it."""
        runtimes = [x for x in runtimes if x in (self.runtimes or runtimes)]
        results = {x: result for x in runtimes if (result := self.run_contender(script, x, python))}
        for runtime, result in results.items():
            print(f"{rival}, {runtime}: {result}", file=sys.stderr)
        for name, directory in directories.items():
            ours = self.run_contender("speed_foveate.py", directory)
            for workload, seconds in ours["seconds"].items():
                rival_seconds, runtime = min(
                    (y["seconds"][workload], x) for x, y in results.items()
                )
                cells = f"{name}, {workload}", seconds, f"{rival}, {runtime}", rival_seconds
                print_comparison(*cells, ours["peak_gb"], results[runtime]["peak_gb"])


def time_prediction(benchmark):
    directories = {
        f"{task}, {preset}": benchmark.train_model(task, preset)
        for task in ("tag", "classify")
        for preset in benchmark.presets
    }
    benchmark.compare_with_rival(directories, "timm", "backbone_baseline.py", RUNTIMES)


def time_detection(benchmark):
    if not benchmark.yolo:
        sys.exit("The part detect needs --yolo.")
    directories = {"detect, fast": benchmark.detector or benchmark.train_model("detect", "fast")}
    script = "yolo_baseline.py"
    benchmark.compare_with_rival(directories, "YOLO11n", script, YOLO_RUNTIMES, benchmark.yolo)


def time_commands(benchmark):
    """The first run of each command warms the caches. The rival makes no request to the hub."""
    path, flags = benchmark.voc_splits[1].paths[0], ("--device", benchmark.device)
    models = {"`everyday`": "everyday"} | {x: benchmark.train_model(x) for x in ("tag", "classify")}
    commands = [partial(run_command, "predict", model, path, *flags) for model in models.values()]
    rival = partial(run_python, SCRIPT_DIRECTORY / "timm_script.py", path)
    for command in (*commands, rival):
        command()
    runs = [[*(command() for command in commands), rival(HF_HUB_OFFLINE="1")] for _ in range(5)]
    *results, (rival_seconds, rival_gb) = np.median(runs, axis=0)
    for name, (seconds, peak_gb) in zip(models, results, strict=True):
        workload = f"`predict`, {name}, one image"
        print_comparison(workload, seconds, "a timm script", rival_seconds, peak_gb, rival_gb)


def time_long_run(benchmark):
    """With tiny images and a tiny backbone, any growth in time or memory is the pipeline's own."""
    directory = benchmark.train_model("tag", name="tiny", **TINY_BACKBONE)
    flags = "--out", benchmark.scratch_directory / "tags.jsonl", "--device", benchmark.device
    counts, results = (1, SHORT_RUN_IMAGE_COUNT, benchmark.long_run_length), []
    for count in counts:
        (image_directory := benchmark.scratch_directory / f"{count}-images").mkdir()
        for index, path in enumerate(islice(cycle(benchmark.small_paths), count)):
            (image_directory / f"{index}.jpg").hardlink_to(path)
        results.append(run_command("predict", directory, image_directory, *flags, "--overwrite"))
    (startup_seconds, _), (short_seconds, short_gb), (long_seconds, long_gb) = results
    print_comparison(
        f"`predict`, an image of {counts[2]:,}, without start-up",
        (long_seconds - startup_seconds) / counts[2],
        f"an image of {counts[1]:,}",
        (short_seconds - startup_seconds) / counts[1],
        long_gb,
        short_gb,
    )


def time_training(benchmark):
    directory = benchmark.scratch_directory
    tag_table = write_tag_table(
        benchmark.voc_splits[0].samples[:TAG_IMAGE_COUNT], directory / "tags"
    )
    for task, data, image_directory, size in (
        ("tag", tag_table, tag_table.parent, f"{TAG_IMAGE_COUNT} images"),
        ("classify", benchmark.class_root, benchmark.class_root, "10 x 5"),
    ):
        paths = sorted(image_directory.rglob("*.jpg"))
        rival_seconds, rival_gb = run_python(SCRIPT_DIRECTORY / "timm_script.py", *paths)
        for preset, cache in (("default", "cold"), ("default", "warm"), ("fast", "cold")):
            flags = "--preset", preset, "--out", directory / "model", "--device", benchmark.device
            environment = {"FOVEATE_CACHE": str(directory / f"{task}-{preset}-cache")}
            seconds, peak_gb = run_command(
                "train", task, data, *flags, "--overwrite", **environment
            )
            workload = f"`train {task}`, {preset}, {size}, {cache}"
            rival = "a timm script that only embeds them"
            print_comparison(workload, seconds, rival, rival_seconds, peak_gb, rival_gb)
    if benchmark.yolo and benchmark.device == "cpu":
        training, _ = read_splits(benchmark.data / "bccd", "trainval", "test")
        training = training.with_samples(training.samples[:100])
        options = {"preset": "fast", "settings": {"training.epochs": 2, "refit_epochs": 0}}
        options |= {"out": directory / "detect", "device": "cpu"}
        seconds = measure_seconds(foveate.train, "detect", training, **options)
        image_seconds = measure_yolo_seconds(benchmark.yolo, "train", len(training.classes))
        workload = "train detect, fast, two epochs of 100, cold"
        print_comparison(workload, seconds, "YOLO11n, extrapolated", 200 * image_seconds)


def time_reading(benchmark):
    def measure_median(*arguments):
        run = partial(subprocess.run, [sys.executable, *arguments], capture_output=True)
        return median(measure_seconds(run) for _ in range(7))

    seconds, rival_seconds = (
        measure_median("-m", "foveate", "--help"),
        measure_median("-c", "import typer"),
    )
    print_comparison("`--help`", seconds, "`import typer`", rival_seconds)
    seconds, peak_gb = run_command("check", benchmark.data / "voc07")
    rival_seconds, rival_gb = run_python("-c", DECODE_SCRIPT, benchmark.data / "voc07")
    workload = "`check`, all of VOC 2007"
    print_comparison(workload, seconds, "Pillow decoding it", rival_seconds, peak_gb, rival_gb)


def time_duplicate_removal(benchmark):
    data, work_directory = benchmark.data / "voc07-candidates", benchmark.scratch_directory
    baseline, directory = "ensemble-boxes' Soft-NMS", work_directory / "dedupe"
    training = read_split_with_candidates(data, "trainval")
    training = training.with_samples(training.samples[:700])
    images = [image[1:] for image in dedupe_speed.read_test_images(data)][:700]
    options = {"out": directory, "settings": {"removal.method": "network"}}
    seconds = measure_seconds(lambda: foveate.train("dedupe", training, **options))
    model = foveate.load(directory, device="cpu")
    latencies, soft_nms_latencies = measure_interleaved(
        [lambda image: model(*image[1:]), lambda image: dedupe_speed.run_soft_nms(*image)], images
    )
    workload, pass_seconds = "train dedupe, 700 images", soft_nms_latencies.sum()
    print_comparison(workload, seconds, "trying seven sigmas of it", 7 * pass_seconds)
    workload = "dedupe, one call, median"
    print_comparison(workload, np.median(latencies), baseline, np.median(soft_nms_latencies))
    seconds = measure_seconds(lambda: model.evaluate(training))
    workload = "evaluate, dedupe, four methods"
    print_comparison(workload, seconds, "four passes of it, without metrics", 4 * pass_seconds)

    output = work_directory / "kept.json"
    flags = "--candidates", data / "test-candidates.json.gz", "--out", output, "--overwrite"
    seconds, peak_gb = run_command("predict", directory, *flags)
    baseline_seconds, _ = run_python(dedupe_speed.__file__, "--baseline", data, output)
    workload = "`predict`, dedupe, 4,952 images"
    print_comparison(workload, seconds, baseline, baseline_seconds, peak_gb)


PARTS = {
    "predict": time_prediction,
    "command": time_commands,
    "detect": time_detection,
    "long-run": time_long_run,
    "train": time_training,
    "read": time_reading,
    "dedupe": time_duplicate_removal,
}


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--presets", nargs="+", default=["default", "fast"])
    parser.add_argument("--runtimes", nargs="+", choices={*RUNTIMES, *YOLO_RUNTIMES})
    parser.add_argument("--stream-length", type=int, help="12 for each core, or 8,192 on a GPU")
    parser.add_argument("--long-run-length", type=int, default=100_000)
    parser.add_argument("--yolo", type=Path, help="a Python that has ultralytics")
    parser.add_argument("--detector", type=Path, help="a fully trained fast model to time instead")
    options = vars(parser.parse_args())
    parts, options["work"] = options.pop("only"), options["work"].absolute()
    options["data"] = options["data"].absolute()
    default_length = 12 * torch.get_num_threads() if options["device"] == "cpu" else 8192
    options["stream_length"] = options["stream_length"] or default_length
    options["work"].mkdir(parents=True, exist_ok=True)
    os.environ["FOVEATE_CACHE"] = str(options["work"] / "cache")
    print_header("workload", "Foveate", "rival", "its time", "speedup", "peak private GB of each")
    with tempfile.TemporaryDirectory(dir=options["work"]) as name, suppress_output():
        benchmark = Benchmark(scratch_directory=Path(name), **options)
        for part in parts:
            PARTS[part](benchmark)


if __name__ == "__main__":
    main()
