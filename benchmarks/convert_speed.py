"""`convert` against supervision, and the growth of `check` and `convert` with the data."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

from harness import get_children_cpu_seconds, print_header, print_row

SUPERVISION_SCRIPT = """
import sys, cv2, supervision
voc, output = sys.argv[1:]
dataset = supervision.DetectionDataset.from_pascal_voc(f"{voc}/JPEGImages", f"{voc}/Annotations")
dataset.as_coco(annotations_path=output)
"""
OUTPUT_NAMES = {"coco": "labels.json", "csv": "labels.csv", "yolo": "yolo", "voc": "voc"}


def time_python(*arguments):
    """Return wall and CPU seconds. The harness polls every 0.1 s, too coarse for these commands."""
    wall_start, cpu_start = time.perf_counter(), get_children_cpu_seconds()
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return time.perf_counter() - wall_start, get_children_cpu_seconds() - cpu_start


def time_convert(data, format, output_directory):
    output = output_directory / OUTPUT_NAMES[format]
    return time_python("-m", "foveate", "convert", data, "--format", format, "--out", output)


def time_supervision(data, output_directory):
    return time_python("-c", SUPERVISION_SCRIPT, data, output_directory / "labels.json")


def time_check(data, output_directory):
    return time_python("-m", "foveate", "check", data, "--json")


def measure_alternately(timers, work_directory, repeat_count, inspect_output=None):
    """Return each timer's median wall and CPU seconds. Every run gets an empty output directory."""
    timings = [[] for _ in timers]
    for _ in range(repeat_count):
        for timer, runs in zip(timers, timings, strict=True):
            with tempfile.TemporaryDirectory(dir=work_directory) as directory:
                runs.append(timer(output_directory=Path(directory)))
                if inspect_output:
                    inspect_output(Path(directory))
    return [[*map(median, zip(*runs, strict=True))] for runs in timings]


def warm_page_cache(directory):
    for path in directory.rglob("*.*"):
        path.read_bytes()


def create_subset(voc, image_count, directory):
    """Link the first `image_count` images of a VOC directory, with their labels and splits."""
    stems = {path.stem for path in sorted((voc / "Annotations").glob("*.xml"))[:image_count]}
    for name, suffix in (("Annotations", ".xml"), ("JPEGImages", ".jpg")):
        (directory / name).mkdir(parents=True)
        for stem in stems:
            (directory / name / f"{stem}{suffix}").symlink_to(voc / name / f"{stem}{suffix}")
    (directory / "ImageSets/Main").mkdir(parents=True)
    for split in ("train", "val", "trainval", "test"):
        listed = stems.intersection((voc / f"ImageSets/Main/{split}.txt").read_text().split())
        (directory / f"ImageSets/Main/{split}.txt").write_text("\n".join(sorted(listed)))
    return directory


def compare_with_supervision(voc, work_directory, repeat_count):
    counts = set()

    def count_output(directory):
        document = json.loads((directory / "labels.json").read_text())
        counts.add((len(document["images"]), len(document["annotations"])))

    timers = [partial(time_convert, voc, "coco"), partial(time_supervision, voc)]
    foveate_times, supervision_times = measure_alternately(
        timers, work_directory, repeat_count, count_output
    )
    if len(counts) > 1:
        sys.exit(f"The outputs differ in their counts of images and boxes: {counts}")
    [(image_count, box_count)] = counts
    print_header(f"{image_count:,} images, {box_count:,} boxes", "wall s", "CPU s")
    print_row("`foveate convert`", *(f"{seconds:.1f}" for seconds in foveate_times))
    print_row(
        f"supervision {version('supervision')}",
        *(f"{seconds:.1f}" for seconds in supervision_times),
    )
    print_row(
        "speedup",
        *(f"x {b / a:.1f}" for a, b in zip(foveate_times, supervision_times, strict=True)),
    )


def measure_growth(voc, work_directory, repeat_count, commands):
    small_count = len([*(voc / "Annotations").glob("*.xml")]) // 10
    counts = small_count, 10 * small_count
    subsets = [create_subset(voc, count, work_directory / str(count)) for count in counts]
    print_header("command", *(f"{count:,} images" for count in counts), "wall time", "CPU time")
    for name, timer in commands.items():
        timers = [partial(timer, subset) for subset in subsets]
        small, large = measure_alternately(timers, work_directory, repeat_count)
        ratios = (f"x {b / a:.1f}" for a, b in zip(small, large, strict=True))
        print_row(f"`{name}`", f"{small[0]:.1f} s", f"{large[0]:.1f} s", *ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["supervision", "convert-growth", "check-growth"])
    parser.add_argument("data", type=Path, help="the VOC 2007 directory")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the median of")
    arguments = parser.parse_args()
    voc = arguments.data.resolve()
    warm_page_cache(voc)
    with tempfile.TemporaryDirectory() as directory:
        common = voc, Path(directory), arguments.repeats
        if arguments.benchmark == "supervision":
            compare_with_supervision(*common)
        elif arguments.benchmark == "check-growth":
            measure_growth(*common, {"check": time_check})
        else:
            timers = {
                f"convert --format {f}": partial(time_convert, format=f) for f in OUTPUT_NAMES
            }
            measure_growth(*common, timers)


if __name__ == "__main__":
    main()
