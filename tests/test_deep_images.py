"""Deep and multiband images through training, prediction, enrollment and export."""

import json
import random

import classify_data
import detect_data
import numpy as np
import onnxruntime
import pytest
import tifffile
from doc_examples import read_examples
from PIL import Image

import foveate

CLASSES = "lime disc", "lime bar"
NODATA = 65535


def encode_thermal(image):
    """A narrow range, a hot pixel, and a border of declared nodata."""
    array = np.asarray(image.convert("L"), np.uint16) + 51250
    array[9, 9], array[:4] = 64000, NODATA
    return array


def encode_fourth_band(image):
    """The scene is in the last band, and the color bands are noise."""
    band = np.asarray(image.convert("L"), np.uint16)
    generator = np.random.default_rng(int(band.sum()))
    return 16 * np.dstack([generator.integers(256, size=(*band.shape, 3), dtype=np.uint16), band])


def write_tiff(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, array, extratags=[(42113, "s", 0, str(NODATA))])


def write_classes(directory, encode, classes, count, seed):
    generator = random.Random(seed)
    for name in classes:
        for index in range(count):
            write_tiff(
                directory / name / f"{index}.tif",
                encode(classify_data.draw_class_image(name, generator)),
            )
    return directory


@pytest.fixture(scope="module", params=[encode_thermal, encode_fourth_band])
def encode(request):
    return request.param


@pytest.fixture(scope="module")
def model(encode, tmp_path_factory):
    root = tmp_path_factory.mktemp("deep")
    data = write_classes(root / "data", encode, CLASSES, 8, seed=0)
    foveate.train("classify", data, out=root / "model", settings=classify_data.CLASSIFY_SETTINGS)
    return foveate.load(root / "model")


def test_classifier_learns_and_enrolls(model, encode, tmp_path):
    enrolled = model.enroll(write_classes(tmp_path / "new", encode, ["blue disc"], 4, seed=1))
    test_directory = write_classes(tmp_path / "test_directory", encode, enrolled.classes, 4, seed=2)
    assert enrolled.evaluate(test_directory).headline()["accuracy"] == 1


@pytest.mark.slow
def test_file_array_and_documented_export_recipe_agree(model, encode, tmp_path):
    array = encode(classify_data.draw_class_image(CLASSES[0], random.Random(3)))
    write_tiff(path := tmp_path / "image.tif", array)
    result = model.predict(path)
    assert model.predict(array).scores == result.scores
    foveate.export(model, onnx_path := tmp_path / "model.onnx", check_on=path)
    exec("\n".join(read_examples("export.md")), recipe := {})
    metadata = onnxruntime.InferenceSession(onnx_path).get_modelmeta().custom_metadata_map
    image = recipe["convert_bands"](tifffile.imread(path), json.loads(metadata["preprocessing"]))
    np.testing.assert_array_equal(image, result.load_image().image)
    scores = recipe["run_model"](str(onnx_path), image)["scores"][0]
    np.testing.assert_allclose(scores, [*result.scores.values()], atol=0.01)


def test_validation_images_do_not_affect_levels(train_tiny, tmp_path):
    for split, offset in (("train", 1000), ("val", 9000)):
        for index, name in enumerate("aabb"):
            array = np.full((8, 8), offset + 100 * index, np.uint16)
            write_tiff(tmp_path / split / name / f"{index}.tif", array)
    train_tiny(data=tmp_path / "train", val=tmp_path / "val")
    manifest = json.loads((tmp_path / "model" / "model.json").read_text())
    assert manifest["preprocessing"]["levels"] == pytest.approx([1000, 1300])


def test_detector_uses_the_band_that_shows_its_objects(tmp_path):
    labels = detect_data.write_detect_dataset(tmp_path / "data", 15)
    for path in labels.parent.glob("*.png"):
        write_tiff(path.with_suffix(".tif"), encode_fourth_band(Image.open(path)))
        path.unlink()
    labels.write_text(labels.read_text().replace(".png", ".tif"))
    foveate.train(
        "detect", labels, out=tmp_path / "model", settings=detect_data.TINY_DETECT_SETTINGS
    )
    path = labels.with_name("p4.tif")
    pixels = np.asarray(foveate.load(tmp_path / "model").predict(path).load_image().image)
    assert np.corrcoef(pixels[..., 0].ravel(), tifffile.imread(path)[..., 3].ravel())[0, 1] > 0.99
