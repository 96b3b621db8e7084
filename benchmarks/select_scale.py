"""The time and memory of `select` on a large directory whose summaries are cached.

Encoding that many images takes hours, so the files are 16 px noise, and their cached summaries are
those of DATA's images with noise added. A cached run reads only the images that it selects.
"""

import random
import time
from pathlib import Path

import torch
from harness import (
    create_argument_parser,
    get_children_cpu_seconds,
    print_header,
    print_row,
    run_command,
)
from torch.nn import functional

import foveate
from foveate.data.file_search import find_images
from foveate.engine.feature_extractor import ImageInput
from foveate.engine.image_summary import summarize_files
from foveate.engine.predictor import Predictor


def write_noise_images(directory, count):
    generator = random.Random(0)
    for index in range(count):
        path = directory / f"{index // 1000:03}" / f"{index:06}.ppm"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"P6 16 16 255\n" + generator.randbytes(3 * 16 * 16))


def fill_summary_cache(model, summary, paths):
    def sample_summaries(images):
        rows = torch.randint(len(summary.labels), (len(images),))
        batch = summary._make(column[rows] for column in summary)
        noise = 0.5 * functional.normalize(torch.randn(batch.embeddings.shape))
        return batch._replace(embeddings=functional.normalize(batch.embeddings + noise))

    predictor = Predictor(lambda file: ImageInput(*file, None), sample_summaries, 1024)
    summarize_files(predictor, model.compute_summary_key(), paths)


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--real-count", type=int, default=1000, help="images of DATA to summarize")
    parser.add_argument("--file-count", type=int, default=100_000)
    arguments = parser.parse_args()
    model, directory = foveate.load(arguments.model), arguments.work / f"{arguments.file_count}"
    real_paths = find_images(arguments.data)
    real_paths = random.Random(0).sample(real_paths, len(real_paths))[: arguments.real_count]
    summary = model.summarize_files(real_paths).summary
    start = time.process_time()
    model.with_thresholds(target_recall=0.9).summarize_files(real_paths)  # Other summaries.
    retrained_seconds = (time.process_time() - start) / len(real_paths)

    if not directory.exists():
        write_noise_images(directory, arguments.file_count)
    fill_summary_cache(model, summary, find_images(directory))
    start = get_children_cpu_seconds()
    seconds, memory = run_command("select", arguments.model, directory, "--count", 100)
    print_header(
        "images", "CPU s", "wall s", "peak private GB", "CPU ms per image, features cached"
    )
    cells = get_children_cpu_seconds() - start, seconds, memory, 1000 * retrained_seconds
    print_row(arguments.file_count, *(f"{cell:.1f}" for cell in cells))


if __name__ == "__main__":
    main()
