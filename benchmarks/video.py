"""The rate of prediction on a video, against the same frames as JPEG files, and its memory.

The H.264 video pans across the photos in DATA, with a cut every second.
"""

import statistics
import time
from itertools import cycle

import av
from harness import create_argument_parser, print_header, print_row, run_command
from PIL import Image, ImageOps

import foveate
from foveate.data.file_search import find_images
from foveate.data.image import ImageLoader

FRAME_RATE, PAN_PIXELS_PER_FRAME = 30, 4
BITS_PER_PIXEL = 0.13  # 8 Mbit/s at 1080p, the usual rate of an upload.


def write_video(path, photo_paths, height, frame_count):
    if path.exists():
        return path
    width, photos = height * 16 // 9, cycle(photo_paths)
    partial_path = path.with_suffix(".partial.mp4")
    with av.open(str(partial_path), "w") as container:
        options = {"preset": "veryfast"}
        stream = container.add_stream("libx264", FRAME_RATE, options, width=width, height=height)
        stream.codec_context.bit_rate = int(BITS_PER_PIXEL * width * height * FRAME_RATE)
        for index in range(frame_count):
            if not (offset := PAN_PIXELS_PER_FRAME * (index % FRAME_RATE)):
                scene_size = width + PAN_PIXELS_PER_FRAME * FRAME_RATE, height
                scene = ImageOps.fit(Image.open(next(photos)).convert("RGB"), scene_size)
            image = scene.crop((offset, 0, offset + width, height))
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return partial_path.rename(path)


def write_frames(video_path):
    directory = video_path.with_suffix("")
    if not directory.exists():
        partial_directory = video_path.with_suffix(".partial")
        partial_directory.mkdir(exist_ok=True)
        for frame in foveate.read_video(video_path):
            image = ImageLoader().load(frame).image
            image.save(partial_directory / f"{frame.index:06}.jpg", quality=90)
        partial_directory.rename(directory)
    return directory


def measure_rates(model, inputs):
    """Return the results per second of wall time, and per second of CPU time."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    result_count = sum("error" not in result.to_json() for result in model.predict(inputs))
    seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    return [result_count / value for value in seconds]


def print_rates(arguments, photo_paths):
    model = foveate.load(arguments.model)
    list(model.predict(photo_paths[:16]))
    print_header("video", "clock", "JPEG files/s", "frames/s", "ratio")
    for height in arguments.heights:
        path = arguments.work / f"{height}p-{arguments.frames}.mp4"
        sources = write_frames(write_video(path, photo_paths, height, arguments.frames)), path
        rounds = [[measure_rates(model, x) for x in sources] for _ in range(arguments.rounds)]
        for clock_index, clock in enumerate(["wall", "CPU"]):
            file_rate, video_rate = (
                statistics.median(rates[clock_index] for rates in source_rounds)
                for source_rounds in zip(*rounds, strict=True)
            )
            ratio = f"{video_rate / file_rate:.0%}"
            print_row(f"{height}p", clock, f"{file_rate:.1f}", f"{video_rate:.1f}", ratio)


def print_memory(arguments, photo_paths):
    print_header("frames, with --out and --draw", "peak private memory, GB")
    height, work = arguments.heights[0], arguments.work
    for frame_count in arguments.memory_frames:
        path = write_video(work / f"{height}p-{frame_count}.mp4", photo_paths, height, frame_count)
        outputs = "--out", work / "results.jsonl", "--draw", work / "annotated", "--overwrite"
        _, gigabytes = run_command("predict", arguments.model, path, *outputs)
        print_row(f"{frame_count} at {height}p", f"{gigabytes:.2f}")


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", default="everyday")
    parser.add_argument("--heights", type=int, nargs="+", default=[360, 720, 1080])
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory-frames", type=int, nargs="*", default=[300, 3000])
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    photo_paths = find_images(arguments.data)
    print_rates(arguments, photo_paths)
    if arguments.memory_frames:
        print_memory(arguments, photo_paths)


if __name__ == "__main__":
    main()
