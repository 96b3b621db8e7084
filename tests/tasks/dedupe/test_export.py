import numpy as np
import onnxruntime
import pytest
from dedupe_data import write_coco, write_json

import foveate

pytestmark = pytest.mark.slow


def create_inputs(count, generator):
    corners, sizes = generator.uniform(20, 400, (count, 2)), generator.uniform(60, 90, (count, 2))
    return {
        "boxes": np.hstack([corners, corners + sizes]).round().astype(np.float32),
        "scores": generator.random(count, np.float32),
        "labels": generator.choice([1, 90, 5], count),
    }


@pytest.mark.parametrize("method", ["network", "nms", "voting"])
def test_call_file_prediction_and_export_agree_for_any_candidate_count(tmp_path, method):
    ground_truth, candidates = write_coco(tmp_path, 30)
    settings = {"removal.method": method, "training": {"epochs": 1, "min_epoch_steps": 1}}
    model = foveate.train(
        "dedupe", ground_truth, candidates=candidates, out=tmp_path / "model", settings=settings
    )
    foveate.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    generator = np.random.default_rng(1)
    for count in (0, 1, 333, 1025, 2100):
        inputs = create_inputs(count, generator)
        boxes, scores, labels, indices, kept = session.run(None, inputs)
        expected = model(**inputs)
        np.testing.assert_allclose(scores[kept], expected.scores, atol=1e-4)
        # Rounding may swap the order of nearly equal scores.
        rows, expected_rows = indices[kept].argsort(), expected.indices.argsort()
        assert indices[kept][rows].tolist() == expected.indices[expected_rows].tolist()
        assert labels[kept][rows].tolist() == expected.labels[expected_rows].tolist()
        np.testing.assert_allclose(boxes[kept][rows], expected.boxes[expected_rows], atol=0.01)

    results = [
        {"image_id": 1, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for (x1, y1, x2, y2), score, label in zip(
            *(x.tolist() for x in inputs.values()), strict=True
        )
    ]
    predicted = model.predict_candidates(write_json(tmp_path / "large.json", results))
    np.testing.assert_allclose([row["score"] for row in predicted], scores[kept], atol=1e-4)
