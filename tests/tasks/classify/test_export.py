import json

import numpy as np
import onnxruntime
import pytest
from classify_data import CLASS_NAMES, SHORT_TRAINING_SETTINGS, write_classify_dataset
from doc_examples import read_examples
from PIL import Image
from tag_data import draw_tag_image

import foveate

pytestmark = pytest.mark.slow


def test_file_takes_any_batch_and_lists_its_classes(classifier, tmp_path):
    checkerboard = (np.indices((91, 37)) // 4).sum(0) % 2 * 255
    Image.fromarray(checkerboard.astype(np.uint8)).save(image := tmp_path / "image.png")
    foveate.export(classifier, file := tmp_path / "model.onnx")
    exec(read_examples("export.md")[0], documented := {})
    outputs, result = documented["run_model"](str(file), image), classifier.predict(image)
    assert tuple(outputs["classes"]) == classifier.classes
    np.testing.assert_allclose(outputs["scores"][0], [*result.scores.values()], atol=0.01)
    session = onnxruntime.InferenceSession(file)
    scores, *_ = session.run(None, {"pictures": np.stack([np.array(draw_tag_image())] * 3)})
    assert scores.shape == (3, 3)
    thresholds = json.loads(session.get_modelmeta().custom_metadata_map["thresholds"])
    assert thresholds == [*classifier.thresholds.values()]


@pytest.mark.parametrize(("learner", "steps"), [("protonet", 2), ("protonet", 0), ("linear", 1)])
def test_reweighting_model_passes_the_parity_check(tmp_path, learner, steps):
    data = write_classify_dataset(tmp_path / "data", dict.fromkeys(CLASS_NAMES[:3], 10))
    settings = SHORT_TRAINING_SETTINGS | {
        "learner": learner,
        "attention.steps": steps,
        "policy.after_epochs": 0,
    }
    options = {"preset": "paper", "size": 32, "settings": settings}
    model = foveate.train("classify", data, out=tmp_path / "model", **options)
    assert foveate.export(model, tmp_path / "model.onnx") < 0.01
