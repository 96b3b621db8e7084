"""Time and memory from 5,000 to 50,000 images, and two processes against one.

DATA is CIFAR-100, with its train and test directories.
"""

import shutil

from harness import (
    create_argument_parser,
    format_percent,
    print_header,
    print_row,
    run_command,
    run_python,
)

import foveate

IMAGE_COUNTS, SEEDS = (5000, 50_000), (0, 1, 2)
SMALL_BACKBONE = ["--backbone", "mobilenetv3_small_050.lamb_in1k", "--size", 64]
SETTINGS = {
    "tag": [*SMALL_BACKBONE, "--set", "training.epochs=2", "--set", "attention.steps=2"],
    "classify": [*SMALL_BACKBONE, "--set", "attention.glance_size=32", "--set", "mode=plain"],
}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def copy_subset(source, count, directory):
    """Copy the first images of each class directory, `count` in all."""
    class_directories = sorted(source.iterdir())
    for class_directory in class_directories if not directory.exists() else ():
        (directory / class_directory.name).mkdir(parents=True)
        for path in sorted(class_directory.iterdir())[: count // len(class_directories)]:
            shutil.copy(path, directory / class_directory.name)
    return directory


def measure_growth(data, work_directory, tasks):
    columns = (f"{unit} at {count:,}" for unit in ("s", "GB") for count in IMAGE_COUNTS)
    print_header("", *columns, "time", "memory")
    for task in tasks:
        settings = SETTINGS[task]
        rows = {"train": [], "predict": []}
        for count in IMAGE_COUNTS:
            images = copy_subset(data / "train", count, work_directory / f"images-{count}")
            model, cache = work_directory / f"{task}-{count}", work_directory / "cold-cache"
            command = ["train", task, images, "--out", model, "--overwrite", *settings]
            rows["train"].append(run_command(*command, FOVEATE_CACHE=str(cache)))
            rows["predict"].append(run_command("predict", model, images, "--json"))
            shutil.rmtree(cache)
        for name, measurements in rows.items():
            seconds, peak_gb = zip(*measurements, strict=True)
            cells = [f"{value:.0f}" for value in seconds] + [f"{value:.2f}" for value in peak_gb]
            ratios = f"x {seconds[1] / seconds[0]:.1f}", f"x {peak_gb[1] / peak_gb[0]:.2f}"
            print_row(f"{name}, {task}", *cells, *ratios)


def compare_process_counts(data, work_directory):
    images = copy_subset(
        data / "train", IMAGE_COUNTS[0], work_directory / f"images-{IMAGE_COUNTS[0]}"
    )
    test_images = copy_subset(data / "test", 2000, work_directory / "test")
    print_header("processes", *(f"mAP, seed {seed}" for seed in SEEDS))
    for count, launcher in ((1, []), (2, TORCHRUN)):
        mean_aps = []
        for seed in SEEDS:
            model = work_directory / f"on-{count}-seed-{seed}"
            options = ["--out", model, "--resume", "--seed", seed, *SETTINGS["tag"]]
            run_python(*launcher, "-m", "foveate", "train", "tag", images, *options)
            mean_aps.append(foveate.load(model).evaluate(test_images).headline()["mAP"])
        print_row(count, *map(format_percent, mean_aps))


def main():
    parser = create_argument_parser(__doc__)
    parts = [*SETTINGS, "processes"]
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    arguments = parser.parse_args()
    if tasks := [task for task in SETTINGS if task in arguments.only]:
        measure_growth(arguments.data, arguments.work, tasks)
    if "processes" in arguments.only:
        compare_process_counts(arguments.data, arguments.work)


if __name__ == "__main__":
    main()
