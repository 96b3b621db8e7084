"""The outputs that are compared between the release that saved a model and the current code."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).resolve().parents[1] / "compatibility" / "fixtures"


def copy_everyday_in_float(output_directory):
    """Copy the bundled tagger with `backbone.precision=float`: int8 scores depend on the CPU."""
    shutil.copytree(files("foveate") / "ready_made" / "everyday", output_directory)
    manifest_path = output_directory / "model.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["settings"]["backbone"]["precision"] = "float"
    manifest_path.write_text(json.dumps(manifest))
    return output_directory


def flatten_json(value, key=""):
    if not isinstance(value, dict | list | tuple):
        return {key: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    leaves = {f"{key}/length": len(value)} if not isinstance(value, dict) else {}
    for name, child in children:
        leaves |= flatten_json(child, f"{key}/{name}")
    return leaves


def predict_fixture(model, directory):
    """Return the model's public state and its predictions for `directory`/inputs, as JSON data."""
    inputs = directory / "inputs"
    if (inputs / "raw.json").exists():
        predictions = model.predict_candidates(inputs / "raw.json", threshold=0.3)
    else:
        predictions = [result.to_json() | {"image": None} for result in model.predict(inputs)]
    validation = model.evaluate_validation()
    outputs = {
        "classes": model.classes,
        "thresholds": dict(model.thresholds),
        "recall_thresholds": dict(model.with_thresholds(target_recall=0.8).thresholds),
        "history": model.history,
        "validation": validation and dict(validation.headline()),
        "predictions": predictions,
    }
    return json.loads(json.dumps(outputs))
