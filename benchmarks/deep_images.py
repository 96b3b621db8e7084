"""Accuracy on deep and multiband images, against the same images as well-exposed 8-bit files.

DATA is UC Merced's Images directory. Each case re-encodes its photographs. Images 00 to 04 of each
class are trained on, 60 to 79 are the validation split, and 80 to 99 are the test split.
"""

import io
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from harness import create_argument_parser, format_percent, print_header, print_row
from PIL import Image

import foveate

IMAGE_SIZE = 112
SETTINGS = {"backbone": {"sizes": [84], "precision": "float"}, "attention.glance_size": 56}
SPLITS = {"train": range(5), "validation": range(60, 80), "test": range(80, 100)}
GDAL_NODATA = 42113


class Scene:
    """One photograph, with the random choices that all of its encodings share."""

    def __init__(self, paths, index):
        generator = np.random.default_rng([index, int(paths[index].stem[-2:])])
        self.index, self.rgb = index, read_rgb(paths[index])
        self.unrelated_rgb = read_rgb(paths[generator.integers(len(paths))])
        self.gray = self.rgb.mean(2).round().astype(np.uint8)
        self.y, self.x = generator.integers(IMAGE_SIZE - 8, size=2)
        self.is_missing = np.indices(self.gray.shape).sum(0) < generator.integers(IMAGE_SIZE // 2)
        self.noise = generator.random(self.rgb.shape)

    def encode_thermal(self):
        return (51250 + self.gray * (250 / 255)).round().astype(np.uint16)

    def encode_12_bit(self):
        return (16 * (self.rgb + self.noise)).astype(np.uint16)

    def fill_missing(self, band, nodata):
        return np.where(self.is_missing, np.array(nodata, band.dtype), band)

    def add_hot_spot(self, size, value=65535):
        band = (1000 + 4 * (self.gray + self.noise[..., 0])).astype(np.uint16)
        band[self.y : self.y + size, self.x : self.x + size] = value
        return band

    def add_near_infrared(self):
        """A simulated band in which vegetation is bright."""
        red, green, blue = self.rgb.transpose(2, 0, 1).astype(float)
        band = 0.6 * self.gray + 4 * (2 * green - red - blue).clip(0, 30) + 10 * self.noise[..., 0]
        return np.dstack([self.rgb, band.clip(0, 255).astype(np.uint8)])

    def add_hot_object(self):
        """The object is in every second image, and is the class."""
        return self.add_hot_spot(4 * (self.index % 2), 12000)


def read_rgb(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE)))


def encode_tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def encode_png(array):
    return imagecodecs.png_encode(np.ascontiguousarray(array), level=1)


def encode_bands(array):
    return encode_tiff(array, photometric="rgb", extrasamples=["unspecified"])


REFERENCES = {
    "gray": lambda s: encode_png(s.gray),
    "masked": lambda s: encode_png(s.fill_missing(s.gray, 0)),
    "color": lambda s: encode_png(s.rgb),
    "object": lambda s: encode_png(((s.add_hot_object() - 1000) / 11000 * 255).astype(np.uint8)),
}
CASES = {  # The description, the reference and the encoder.
    "thermal": ("16-bit, 51,250 to 51,500", "gray", lambda s: encode_png(s.encode_thermal())),
    "nodata": (
        "float, undeclared nodata of -9999",
        "masked",
        lambda s: encode_tiff(s.fill_missing(s.gray.astype(np.float32) / 7 - 5, -9999)),
    ),
    "declared-nodata": (
        "16-bit, GDAL_NODATA of 65535",
        "masked",
        lambda s: encode_tiff(
            s.fill_missing(s.encode_thermal(), 65535), extratags=[(GDAL_NODATA, "s", 0, "65535")]
        ),
    ),
    "zero-nodata": (
        "16-bit thermal, undeclared nodata of 0",
        "masked",
        lambda s: encode_png(s.fill_missing(s.encode_thermal(), 0)),
    ),
    "hot-pixel": (
        "one hot pixel in one image",
        "gray",
        lambda s: encode_png(s.add_hot_spot(int(s.index == 0))),
    ),
    "hot-pixels": ("one hot pixel in each image", "gray", lambda s: encode_png(s.add_hot_spot(1))),
    "12-bit": ("12-bit color in a 16-bit PNG", "color", lambda s: encode_png(s.encode_12_bit())),
    "nir-as-alpha": (
        "8-bit RGB and near infrared, declared as alpha",
        "color",
        lambda s: encode_tiff(s.add_near_infrared(), photometric="rgb"),
    ),
    "nir": (
        "16-bit RGB and near infrared",
        "color",
        lambda s: encode_bands(s.add_near_infrared().astype(np.uint16) * 40),
    ),
    "nir-only": (
        "the scene in band 4 only, under an unrelated RGB image",
        "gray",
        lambda s: encode_bands(np.dstack([s.unrelated_rgb, s.gray])),
    ),
    "hot-object": (
        "a hot object of 4 x 4 pixels is the class",
        "object",
        lambda s: encode_png(s.add_hot_object()),
    ),
}


def write_split(data, split, directory, encode, is_object_class):
    paths = [path for path in sorted(data.glob("*/*")) if int(path.stem[-2:]) in SPLITS[split]]
    for index, path in enumerate(paths):
        content = encode(Scene(paths, index))
        class_directory = directory / (str(index % 2) if is_object_class else path.parent.name)
        class_directory.mkdir(parents=True, exist_ok=True)
        suffix = ".png" if imagecodecs.png_check(content) else ".tif"
        (class_directory / path.name).with_suffix(suffix).write_bytes(content)
    return directory


def measure_accuracy(arguments, name, encode, is_object_class):
    with tempfile.TemporaryDirectory() as root:
        training, evaluated = (
            write_split(arguments.data, split, Path(root, str(index)), encode, is_object_class)
            for index, split in enumerate(["train", arguments.split])
        )
        model = foveate.train(
            "classify",
            training,
            out=arguments.work / name,
            settings=SETTINGS,
            overwrite=True,
        )
        return model.evaluate(evaluated).headline()["accuracy"]


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments, baselines = parser.parse_args(), {}
    print_header("images", "accuracy", "as 8-bit", "difference")
    for name in arguments.cases:
        description, reference, encode = CASES[name]
        is_object_class = reference == "object"
        if reference not in baselines:
            baselines[reference] = measure_accuracy(
                arguments, reference, REFERENCES[reference], is_object_class
            )
        accuracy, baseline = (
            measure_accuracy(arguments, name, encode, is_object_class),
            baselines[reference],
        )
        difference = f"{100 * (accuracy - baseline):+.1f}"
        print_row(description, format_percent(accuracy, 1), format_percent(baseline, 1), difference)


if __name__ == "__main__":
    main()
