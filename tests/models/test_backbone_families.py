"""Backbones with unusual outputs either give a feature map or are rejected. Weights are random."""

import json

import dedupe_data
import pytest
import timm
import tiny_runs
from tag_data import draw_tag_image

import foveate

PIT, CROSSVIT = "pit_ti_224.in1k", "crossvit_tiny_240.in1k"


@pytest.fixture(autouse=True)
def _skip_pretrained_weights(monkeypatch):
    create_model = timm.create_model

    def create_untrained_model(name, pretrained=False, **options):
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_untrained_model)


@pytest.mark.parametrize(
    ("task", "name", "size"),
    [
        ("tag", PIT, 224),
        ("tag", PIT, 64),
        ("tag", "pit_ti_distilled_224.in1k", 224),
        ("tag", CROSSVIT, 240),
        ("classify", PIT, 224),
        ("classify", CROSSVIT, 240),
        ("classify", "efficientvim_m1.e300_in1k", 224),
        ("detect", PIT, 224),
        ("detect", CROSSVIT, 224),
    ],
)
def test_backbone_without_feature_map_is_rejected(tmp_path, task, name, size):
    data = tiny_runs.prepare_tiny_run(task, tmp_path / "data")["data"]
    with pytest.raises(foveate.FoveateError) as raised:
        foveate.train(task, data, out=tmp_path / "model", backbone=name, size=size)
    assert raised.value.subject == name


def test_tagger_trains_on_a_selected_stage_of_pit(train_tiny):
    model = train_tiny({"backbone.name": PIT, "backbone.sizes": [64], "backbone.stride": 16})
    labels = model.predict(draw_tag_image(square=(10, 10)), threshold=0).labels
    assert {label.name for label in labels} == {"disc", "square"}


def test_a_saved_pit_tagger_still_loads(train_tiny, tmp_path):
    """Format-1 taggers could be trained on PiT's class token."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("foveate.models.backbone.Backbone.validate_feature_map", lambda *_: None)
        trained = train_tiny({"backbone.name": PIT, "backbone.sizes": [64], "backbone.stride": 0})
    assert foveate.load(tmp_path / "model").predict(draw_tag_image()) == trained.predict(
        draw_tag_image()
    )


def test_a_saved_pit_deduper_still_loads(tmp_path):
    labels, candidates = dedupe_data.write_coco(tmp_path, 4)
    for index, image in enumerate(json.loads(labels.read_text())["images"]):
        source = draw_tag_image(square=(10 * index, 10))
        source.resize((image["width"], image["height"])).save(tmp_path / image["file_name"])
    settings = {
        "appearance": True,
        "backbone": {"name": PIT, "sizes": [64]},
        "removal.method": "network",
        "training": {"epochs": 1, "min_epoch_steps": 1, "small_set": 0},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("foveate.models.backbone.Backbone.validate_feature_map", lambda *_: None)
        foveate.train(
            "dedupe", labels, candidates=candidates, out=tmp_path / "model", settings=settings
        )
    assert foveate.load(tmp_path / "model").extractor.get_backbone().name == PIT
