"""`foveate serve` under 32 clients: its rate and answers against `predict`, and its memory.

python benchmarks/serve.py VOC2007 --work runs/serve
"""

import io
import json
import math
import re
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from itertools import cycle, islice
from subprocess import PIPE
from typing import NamedTuple

import psutil
from harness import create_argument_parser, print_header, print_row, train_tagger
from PIL import Image

import foveate
from foveate.data.read import read_dataset

CLIENT_COUNT, MEMORY_SAMPLE_COUNT, MAX_MEGABYTES = 32, 10, 2
BOUNDARY = "foveate-benchmark-boundary"
SMALL_MODEL_SETTINGS = {
    "backbone": {"name": "resnet18.a1_in1k", "sizes": [64]},
    "glimpses.mode": "never",
    "training.epochs": 1,
}


class Upload(NamedTuple):
    contents: bytes
    expected_status: int = 200
    is_chunked: bool = False


class Server:
    """A server process, and 32 clients that each keep one connection and one open request."""

    def __init__(self, process, port):
        self.process, self.port = process, port

    def post_all(self, uploads):
        """Return the status and body of each response."""
        client = threading.local()

        def open_connection():
            client.connection = HTTPConnection("127.0.0.1", self.port)

        with ThreadPoolExecutor(CLIENT_COUNT, initializer=open_connection) as pool:
            return list(pool.map(lambda upload: post_image(client.connection, upload), uploads))

    def get_cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])

    def get_private_megabytes(self):
        memory = self.process.memory_info()
        return (memory.rss - memory.shared) / 1e6


@contextmanager
def start_server(model, *flags):
    command = [sys.executable, "-m", "foveate", "serve", model, "--port", 0, *flags]
    with psutil.Popen(list(map(str, command)), stderr=PIPE, text=True) as process:
        try:
            matches = (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in process.stderr)
            yield Server(process, int(next(filter(None, matches))[1]))
        finally:
            process.terminate()


def post_image(connection, upload):
    header = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="picture"; filename="a"\r\n\r\n'
    parts = [header.encode(), upload.contents, f"\r\n--{BOUNDARY}--\r\n".encode()]
    body = iter(parts) if upload.is_chunked else b"".join(parts)
    headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}
    connection.request("POST", "/api/predict", body, headers)
    response = connection.getresponse()
    return response.status, response.read()


def measure_call(function, get_cpu_seconds):
    """Return the value of `function`, its wall time and its CPU time."""
    start, cpu_start = time.perf_counter(), get_cpu_seconds()
    return function(), time.perf_counter() - start, get_cpu_seconds() - cpu_start


def compare_with_stream(model_name, paths, round_count):
    model, uploads = foveate.load(model_name), [Upload(path.read_bytes()) for path in paths]

    def predict_stream(paths=paths):
        return [json.dumps(result.to_json()) for result in model.predict(paths)]

    with start_server(model_name) as server:
        predict_stream(paths[:CLIENT_COUNT])
        server.post_all(uploads[:CLIENT_COUNT])
        stream_runs, server_runs = [], []
        for _ in range(round_count):
            stream_runs.append(measure_call(predict_stream, time.process_time))
            server_runs.append(
                measure_call(lambda: server.post_all(uploads), server.get_cpu_seconds)
            )
    print_header("command", "images/s", "of the stream", "CPU ms per image")
    stream_seconds = statistics.median(seconds for _, seconds, _ in stream_runs)
    for name, runs in (("`predict`", stream_runs), ("`serve`", server_runs)):
        seconds, cpu_seconds = (statistics.median(run[i] for run in runs) for i in (1, 2))
        rate, cpu_milliseconds = len(paths) / seconds, 1000 * cpu_seconds / len(paths)
        print_row(name, f"{rate:.1f}", f"{stream_seconds / seconds:.0%}", f"{cpu_milliseconds:.1f}")
    expected = [json.loads(line) | {"image": "a"} for line in stream_runs[0][0]]
    differences = [
        compute_max_difference(json.loads(body), record)
        for responses, _, _ in server_runs
        for (_, body), record in zip(responses, expected, strict=True)
    ]
    print(
        f"\nOf {len(differences)} answers, {differences.count(0)} are identical to those of "
        f"predict. The largest difference is {max(differences):.2g}."
    )


def compute_max_difference(first, second):
    """Return the largest difference of two JSON values' floats, or inf if anything else differs."""
    if isinstance(first, float) and isinstance(second, float):
        return abs(first - second)
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        first, second = list(first.values()), [second[key] for key in first]
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return max(map(compute_max_difference, first, second), default=0)
    return 0 if first == second else math.inf


def generate_mixed_uploads(paths):
    """Yield uploads without end, of which one in ten is oversized or damaged."""
    images = cycle([path.read_bytes() for path in paths])
    large_file = next(images) + bytes(2 * MAX_MEGABYTES * 10**6)
    Image.new("1", (20_000, 20_000)).save(large_image := io.BytesIO(), "PNG")
    bad_uploads = [
        Upload(large_file, 413),
        Upload(large_file, 413, is_chunked=True),
        Upload(large_image.getvalue(), 413),
        Upload(next(images)[:5000], 400),
        Upload(b"not an image" * 10_000, 400),
    ]
    for bad_upload in cycle(bad_uploads):
        yield from map(Upload, islice(images, 9))
        yield bad_upload


def measure_memory(model_directory, paths, request_count):
    mixed_uploads, statuses = generate_mixed_uploads(paths), Counter()
    print_header("requests", "private memory, MB", "unexpected statuses")
    with start_server(model_directory, "--max-megabytes", MAX_MEGABYTES) as server:
        print_row(0, f"{server.get_private_megabytes():.0f}", "")
        for _ in range(MEMORY_SAMPLE_COUNT):
            uploads = list(islice(mixed_uploads, request_count // MEMORY_SAMPLE_COUNT))
            new_statuses = [status for status, _ in server.post_all(uploads)]
            statuses.update(new_statuses)
            pairs = zip(uploads, new_statuses, strict=True)
            unexpected_count = sum(upload.expected_status != status for upload, status in pairs)
            print_row(statuses.total(), f"{server.get_private_megabytes():.0f}", unexpected_count)
    print(f"\nStatuses: {dict(sorted(statuses.items()))}")


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", default="everyday", help="the model whose rate is measured")
    parser.add_argument("--images", type=int, default=512, help="images in each round")
    parser.add_argument("--rounds", type=int, default=3, help="0 skips the rate")
    parser.add_argument("--requests", type=int, default=10_000, help="0 skips the memory")
    arguments = parser.parse_args()
    dataset = read_dataset(arguments.data)
    paths = dataset.paths[: arguments.images]
    if arguments.rounds:
        compare_with_stream(arguments.model, paths, arguments.rounds)
    if arguments.requests:
        directory = arguments.work / "small-tagger"
        train_tagger(
            dataset.with_samples(dataset.samples[:200]), directory, settings=SMALL_MODEL_SETTINGS
        )
        measure_memory(directory, paths, arguments.requests)


if __name__ == "__main__":
    main()
