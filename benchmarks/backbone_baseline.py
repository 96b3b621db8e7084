"""The rival of tagging and classifying: timm's DINOv2-S at 224 px, from files to embeddings.

That is nearly all the cost of a linear probe or a nearest centroid. As a script it is a contender
of `speed.py`, whose variants are `RUNTIMES`.
"""

import io
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import timm
import torch
from PIL import Image
from speed_protocol import CORE_COUNT, Contender, list_loader_options, run_contender
from torch.utils.data import DataLoader, Dataset

BACKBONE_NAME, IMAGE_SIZE = "vit_small_patch14_reg4_dinov2.lvd142m", 224
RUNTIMES = ["float32", "bfloat16", "torch.compile", "ONNX Runtime", "OpenVINO"]


class ImageFiles(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return load_image(self.paths[index])


def create_pytorch_backbone(size=IMAGE_SIZE):
    network = timm.create_model(BACKBONE_NAME, pretrained=True, img_size=size).eval()
    return network.requires_grad_(False)


def export_backbone():
    graph, example = io.BytesIO(), torch.zeros(1, 3, IMAGE_SIZE, IMAGE_SIZE)
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(create_pytorch_backbone(), example, graph, **options)
    return graph.getvalue()


def create_backbone(runtime, device):
    """Return a function from normalized images on `device` to their embeddings on the host."""
    if runtime in ("ONNX Runtime", "OpenVINO") and device != "cpu":
        raise NotImplementedError("it is timed on a CPU only")
    if runtime == "ONNX Runtime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORE_COUNT
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(export_backbone(), options)
        return lambda images: session.run(None, {"x": images.contiguous().numpy()})
    if runtime == "OpenVINO":  # It selects bfloat16 by itself where that is fast.
        import openvino

        core, options = openvino.Core(), {"INFERENCE_NUM_THREADS": CORE_COUNT}
        model = core.compile_model(core.read_model(export_backbone()), "CPU", options)
        return lambda images: model(images.contiguous().numpy())
    has_bfloat16 = device != "cpu" or torch.cpu.get_capabilities().get("avx512_bf16")
    if runtime == "bfloat16" and not has_bfloat16:
        raise NotImplementedError("this CPU emulates it")
    dtype = torch.bfloat16 if has_bfloat16 and runtime != "float32" else torch.float32
    network = create_pytorch_backbone().to(device, dtype)
    network = torch.compile(network) if runtime == "torch.compile" else network
    return lambda images: network(images.to(dtype)).cpu()


def load_image(path, size=IMAGE_SIZE):
    with Image.open(path) as image:
        return np.array(image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC))


def normalize_images(images):
    return (images.permute(0, 3, 1, 2) / 255 - 0.45) / 0.225


def load_batches(paths, size=IMAGE_SIZE, batch_size=16):
    """Yield batches of normalized images, decoded in parallel."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(paths), batch_size):
            images = pool.map(lambda x: load_image(x, size), paths[start : start + batch_size])
            yield normalize_images(torch.from_numpy(np.stack([*images])))


def embed_images(network, paths, batch_size=4, size=IMAGE_SIZE):
    with torch.inference_mode():
        return [network(batch) for batch in load_batches(paths, size, batch_size)]


def create_contender(runtime, device):
    backbone = create_backbone(runtime, device)

    @torch.inference_mode()
    def embed_batch(images):
        return backbone(normalize_images(images.to(device, non_blocking=True)))

    @lru_cache(maxsize=1)
    def get_loader(paths, batch_size, worker_count):
        """Its workers persist, so that their start-up is not counted."""
        options = {"num_workers": worker_count, "persistent_workers": worker_count > 0}
        return DataLoader(ImageFiles(paths), batch_size, pin_memory=device != "cpu", **options)

    def embed_stream(paths, batch_size, worker_count):
        for images in get_loader(tuple(paths), batch_size, worker_count):
            embed_batch(images)

    def embed_image(path):
        return embed_batch(torch.from_numpy(load_image(path))[None])

    return Contender(embed_image, embed_stream, list_loader_options(device))


if __name__ == "__main__":
    run_contender(create_contender)
