import numpy as np
import pytest
import torch
from doc_examples import read_examples
from PIL import Image
from tag_data import draw_tag_image

import foveate
from foveate.data.sample_photos import load_sample_photo
from foveate.onnx_export.parity import TOLERANCE
from foveate.tasks.tag.export import TaggerExportWrapper


@pytest.mark.slow
def test_int8_file_of_the_bundled_tagger_equals_predict(tmp_path):
    model, onnx_path = foveate.load("everyday", device="cpu"), tmp_path / "model.onnx"
    checkerboard = (np.indices((91, 37)) // 4).sum(0) % 2 * 255
    Image.fromarray(checkerboard.astype(np.uint8)).save(tmp_path / "checkerboard.png")
    load_sample_photo("chelsea").resize((1400, 900)).save(tmp_path / "cat.jpg")
    foveate.export("everyday", onnx_path)
    assert onnx_path.stat().st_size < 30e6
    exec(read_examples("export.md")[0], recipe := {})
    for path in (tmp_path / "checkerboard.png", tmp_path / "cat.jpg"):
        result, outputs = model.predict(path), recipe["run_model"](str(onnx_path), path)
        np.testing.assert_allclose(outputs["scores"][0], [*result.scores.values()], atol=1e-4)
    cat_index = outputs["classes"].index("cat")
    assert outputs["kept"][0].nonzero()[0].tolist() == [cat_index]
    box = outputs["boxes"][0, cat_index] * ([1400, 900] * 2)
    np.testing.assert_allclose(box, result.labels[0].box, atol=0.1)


@torch.no_grad()
def test_parity_check_detects_a_flipped_input(tagger_directory, tmp_path):
    model, image = foveate.load(tagger_directory, device="cpu"), draw_tag_image((15, 70), (110, 10))
    image.save(path := tmp_path / "image.png")
    wrapper = TaggerExportWrapper(model)
    images = model.extractor.load_image(path).get_pixels(model.extractor.views[0])[None]

    def measure_error(batch):
        arrays = (tensor.numpy() for tensor in wrapper(batch))
        return wrapper.compute_parity_error(
            path, dict(zip(wrapper.output_names, arrays, strict=True))
        )

    assert measure_error(images) <= TOLERANCE < measure_error(images.flip(1))


@pytest.mark.parametrize(("name", "remedy"), [("mine.onnx", "--overwrite"), ("m.pt", ".onnx")])
def test_export_replaces_no_existing_file(run_cli, tagger_directory, tmp_path, name, remedy):
    (tmp_path / name).write_text("mine")
    status, _, stderr = run_cli("export", tagger_directory, "--out", tmp_path / name)
    assert (status, (tmp_path / name).read_text()) == (2, "mine") and remedy in stderr
