"""Write fixtures/format-N.tar.xz: a small model of each task, its inputs and its predictions.

Run this once for each released format, with that release installed:

    PYTHONPATH=tests/helpers python tests/compatibility/create_fixtures.py
"""

import contextlib
import hashlib
import json
import tarfile
import tempfile
from pathlib import Path

import classify_data
import dedupe_data
import detect_data
import numpy as np
import safetensors.torch
import tag_data
from PIL import Image
from saved_predictions import FIXTURE_DIRECTORY, copy_everyday_in_float, predict_fixture

import foveate


def convert_to_16_bit(directory):
    for path in directory.glob("*.png"):
        Image.fromarray(np.asarray(Image.open(path).convert("L"), np.uint16) * 12).save(path)


def quantize_weights(model_directory, step_fraction):
    """Round large tensors to `step_fraction` of their std, so that the archive compresses."""
    [path] = model_directory.glob("*.safetensors")
    tensors = safetensors.torch.load(path.read_bytes())
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel() > 10_000 and tensor.any():
            step = 2 ** (step_fraction * tensor.std()).log2().round()
            tensors[name] = (tensor / step).round() * step + 0.0
    content = safetensors.torch.save(tensors)
    digest = hashlib.sha256(content).hexdigest()
    path.unlink()
    (model_directory / f"weights-{digest[:12]}.safetensors").write_bytes(content)
    manifest_path = model_directory / "model.json"
    manifest = json.loads(manifest_path.read_text()) | {"weights_sha256": digest}
    manifest_path.write_text(json.dumps(manifest, indent=2))


def train_models(data):
    for name in ("tag", "tag-16-bit"):
        labels = tag_data.write_tag_dataset(data / name, 60)
        inputs = tag_data.write_tag_dataset(Path(name, "inputs"), 4, seed=1).parent
        if name == "tag-16-bit":
            convert_to_16_bit(labels.parent), convert_to_16_bit(inputs)
        settings = tag_data.TAG_SETTINGS | {"attention.width": 16}
        foveate.train("tag", labels, out=f"{name}/model", settings=settings)

    classify_data.write_classify_dataset(
        data / "classify", dict.fromkeys(classify_data.CLASS_NAMES[:3], 6)
    )
    classify_data.write_classify_dataset(
        Path("classify/inputs"), dict.fromkeys(classify_data.CLASS_NAMES[::5], 1), seed=1
    )
    settings = {"backbone": {"sizes": [84], "precision": "float"}, "attention.glance_size": 56}
    foveate.train("classify", data / "classify", out="classify/model", settings=settings)
    quantize_weights(Path("classify/model"), 0.02)

    labels = detect_data.write_detect_dataset(data / "detect", 40)
    detect_data.write_detect_dataset(Path("detect/inputs"), 4, seed=1)
    settings = detect_data.DETECT_SETTINGS | {
        "head.width": 32,
        "head.heads": 4,
        "removal.method": "network",
    }
    foveate.train("detect", labels, out="detect/model", settings=settings)
    quantize_weights(Path("detect/model"), 0.7)

    labels, candidates = dedupe_data.write_coco(data / "dedupe", 120)
    dedupe_data.write_coco(Path("dedupe/inputs"), 3, seed=1)
    settings = dedupe_data.DEDUPE_SETTINGS | {"removal.method": "network"}
    foveate.train("dedupe", labels, candidates=candidates, out="dedupe/model", settings=settings)
    quantize_weights(Path("dedupe/model"), 0.1)


def main():
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        Path("fixtures").mkdir()
        with contextlib.chdir("fixtures"):
            train_models(Path(root, "data"))
            version = json.loads(Path("tag/model/model.json").read_text())["format_version"]
            tag_data.write_tag_dataset(Path("everyday/inputs"), 3, seed=1)
            everyday = copy_everyday_in_float(Path(root, "everyday"))
            with tarfile.open(FIXTURE_DIRECTORY / f"format-{version}.tar.xz", "x:xz") as archive:
                for directory in sorted(Path().iterdir()):
                    model_path = everyday if directory.name == "everyday" else directory / "model"
                    expected = predict_fixture(foveate.load(model_path, device="cpu"), directory)
                    (directory / "expected.json").write_text(json.dumps(expected))
                    archive.add(directory)


if __name__ == "__main__":
    main()
