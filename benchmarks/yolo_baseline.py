"""Times an untrained Ultralytics YOLO11n at 640 px. Run it in a separate environment.

`train CLASS_COUNT` and `predict IMAGE...` print the median seconds per image. Otherwise it is a
contender of `speed.py`.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from statistics import median

from speed_protocol import (
    CORE_COUNT,
    Contender,
    list_loader_options,
    measure_seconds,
    run_contender,
)

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}

import cv2
import torch
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

BATCH_SIZE, OBJECTS_PER_IMAGE = 16, 8
EXPORT_FORMATS = {"ONNX Runtime": "onnx", "OpenVINO": "openvino"}


def measure_training(class_count):
    """Use the default batch size, and omit a real epoch's loading, augmentation and validation."""
    model = DetectionModel("yolo11n.yaml", nc=class_count, verbose=False).train()
    model.args = get_cfg()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    batch = {
        "img": torch.rand(BATCH_SIZE, 3, 640, 640),
        "batch_idx": torch.arange(BATCH_SIZE).repeat_interleave(OBJECTS_PER_IMAGE).float(),
        "cls": torch.randint(class_count, (BATCH_SIZE * OBJECTS_PER_IMAGE, 1)).float(),
        "bboxes": torch.rand(BATCH_SIZE * OBJECTS_PER_IMAGE, 4) * 0.2
        + torch.tensor([0.4, 0.4, 0.05, 0.05]),
    }

    def run_step():
        torch.set_num_threads(CORE_COUNT)
        model(batch)[0].sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return median([measure_seconds(run_step) for _ in range(4)][1:]) / BATCH_SIZE


def create_contender(runtime, device):
    model = YOLO("yolo11n.yaml")
    options = {"device": device, "verbose": False} | ({} if device == "cpu" else {"quantize": 16})
    if export_format := EXPORT_FORMATS.get(runtime):
        if device != "cpu":
            raise NotImplementedError("it is timed on a CPU only")
        os.chdir(Path(sys.argv[-1]).parent)  # The export is written to the current directory.
        model = YOLO(model.export(format=export_format, dynamic=True, simplify=False), "detect")

    def detect_objects(images):
        torch.set_num_threads(CORE_COUNT)  # Ultralytics sets its own when it selects a device.
        return [result.boxes.data.cpu() for result in model(images, **options)]

    def detect_stream(paths, batch_size, worker_count):
        with ThreadPoolExecutor(max(1, worker_count)) as pool:
            for images in batched(
                (pool.map if worker_count else map)(cv2.imread, paths), batch_size
            ):
                detect_objects(list(images))

    return Contender(detect_objects, detect_stream, list_loader_options(device))


def measure_latency(paths):
    detect_objects = create_contender("PyTorch", "cpu").predict_image
    detect_objects(paths[0])
    return median(measure_seconds(detect_objects, path) for path in paths)


if __name__ == "__main__":
    mode, *arguments = sys.argv[1:]
    if mode == "train":
        print(measure_training(int(*arguments)))
    elif mode == "predict":
        print(measure_latency(arguments))
    else:
        run_contender(create_contender)
