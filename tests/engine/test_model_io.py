import json
import shutil

import pytest
from tag_data import draw_tag_image, write_tag_dataset
from tiny_runs import read_manifest

import foveate


def edit_manifest(change):
    def apply_change(directory):
        change(manifest := read_manifest(directory))
        (directory / "model.json").write_text(json.dumps(manifest))

    return apply_change


def get_weights_path(directory):
    return next(directory.glob("weights-*"))


def test_moved_model_predicts_without_its_training_data(train_tiny, tmp_path):
    trained = train_tiny(data=write_tag_dataset(tmp_path / "data", 12))
    shutil.rmtree(tmp_path / "data")
    moved = foveate.load((tmp_path / "model").rename(tmp_path / "moved"))
    assert moved.predict(draw_tag_image((5, 5))) == trained.predict(draw_tag_image((5, 5)))


@pytest.mark.parametrize(
    ("corrupt_model", "subject", "detail"),
    [
        (lambda path: (path / "model.json").unlink(), "copy", "no model.json"),
        (lambda path: (path / "model.json").write_text('{"task": '), "model.json", "damaged"),
        (lambda path: get_weights_path(path).unlink(), ".safetensors", "missing"),
        (lambda path: get_weights_path(path).write_bytes(b"\x80\x04"), ".safetensors", "damaged"),
        (edit_manifest(lambda x: x.update(format_version=99)), "model.json", "99"),
        (edit_manifest(lambda x: x["classes"].append("extra")), "copy", "damaged"),
        (edit_manifest(lambda x: x.update(backbone_hashes=["0"])), "resnet18.a1_in1k", "weights"),
        (
            edit_manifest(lambda x: x["settings"]["backbone"].update(name="hf-hub:a/b")),
            "hf-hub:a/b",
            "pretrained",
        ),
    ],
)
def test_corrupt_model_is_rejected(tagger_directory, tmp_path, corrupt_model, subject, detail):
    directory = shutil.copytree(tagger_directory, tmp_path / "copy")
    corrupt_model(directory)
    with pytest.raises(foveate.FoveateError) as raised:
        foveate.load(directory)
    assert str(raised.value.subject).endswith(subject)
    assert detail in raised.value.cause
