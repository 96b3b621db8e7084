import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from doc_examples import ROOT
from PIL import Image
from tag_data import draw_tag_image, write_tag_dataset

import foveate
from foveate.data.read import open_dataset
from foveate.tasks.tag.network import create_network
from foveate.tasks.tag.objective import TagObjective


def test_unreadable_image_is_reported_and_skipped(train_tiny, tmp_path, capsys):
    labels = write_tag_dataset(tmp_path / "data", 10)
    truncated_path = labels.with_name("003.png")
    truncated_path.write_bytes(truncated_path.read_bytes()[:200])
    contents = {path: path.read_bytes() for path in labels.parent.iterdir()}
    train_tiny(data=labels)
    stderr = capsys.readouterr().err
    assert "unreadable" in stderr and f"(1): {truncated_path}" in stderr
    assert {path: path.read_bytes() for path in labels.parent.iterdir()} == contents


def test_table_without_negatives_is_rejected(train_tiny, tmp_path):
    labels = write_tag_dataset(tmp_path / "data", 3)
    labels.write_text("image,square,disc\n001.png,1,\n002.png,,1\n")
    with pytest.raises(foveate.FoveateError) as raised:
        train_tiny(data=labels)
    assert raised.value.subject == labels
    assert " 0 " in raised.value.remedy


def test_one_image_is_enough_to_train(train_tiny, tmp_path):
    draw_tag_image((5, 5)).save(tmp_path / "only.png")
    (tmp_path / "labels.csv").write_text("image,tags\nonly.png,square\n")
    model = train_tiny({"training.min_epoch_steps": 20}, data=tmp_path / "labels.csv")
    assert model.evaluate_validation() is None
    assert [label.name for label in model.predict(draw_tag_image((5, 5))).labels] == ["square"]


def test_validation_classes_are_matched_by_name(train_tiny, tmp_path, capsys):
    labels = write_tag_dataset(tmp_path / "validation", 8, seed=2)
    labels.write_text(labels.read_text().replace("disc", "aardvark"))
    metrics = train_tiny(val=labels).evaluate_validation().classes
    assert "ignored: aardvark" in capsys.readouterr().err
    assert (metrics["square"].positives, metrics["disc"].positives) == (4, 0)


def test_training_images_are_rejected_as_validation_data(train_tiny, tag_labels):
    with pytest.raises(foveate.FoveateError, match="--val"):
        train_tiny(val=tag_labels)


def test_levels_of_16_bit_images_are_fitted_and_saved(train_tiny, tmp_path):
    for name, level in (("dim", 1000), ("bright", 4000)):
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.fromarray(np.full((8, 8), level, np.uint16)).save(tmp_path / "data" / name / "1.png")
    train_tiny(data=tmp_path / "data")
    assert foveate.load(tmp_path / "model").image_loader.levels == pytest.approx((1000, 4000))


def test_tuned_backbone_is_trained_and_saved(train_tiny, tagger, tmp_path):
    tuned = train_tiny({"backbone.tune": True})
    assert not torch.equal(*(next(x.extractor.backbones.parameters()) for x in (tagger, tuned)))
    assert foveate.load(tmp_path / "model").predict(draw_tag_image((5, 5))) == tuned.predict(
        draw_tag_image((5, 5))
    )


def test_ablation_settings_change_the_recurrent_attention(train_tiny):
    image, scores = draw_tag_image((15, 70), (110, 10)), set()
    ablations = [{}, {"policy.kind": "grid"}, {"attention.lstm": False}, {"attention.steps": 1}]
    for index, ablation in enumerate(ablations):
        settings = {"attention.steps": 5} | ablation
        result = train_tiny(settings, out=f"model-{index}").predict(image)
        assert (len(result.glimpses), result.windows) == (settings["attention.steps"], [])
        scores.add(result.scores["square"])
    assert len(scores) == len(ablations)


@pytest.mark.parametrize("mirror", ["map", "picture"])
def test_cropping_and_flipping_give_ten_views(tagger, mirror):
    settings = tagger.settings.with_overrides({"views": {"crop": 0.75, "mirror": mirror}})
    assert len(set(create_network(settings, tagger.extractor, 2).crops)) == 10


@pytest.mark.slow
def test_paper_coco_recipe_runs_on_a_coco_layout(run_cli, tmp_path):
    (tmp_path / "coco" / "annotations").mkdir(parents=True)
    for split in ("train2014", "val2014"):
        write_tag_dataset(tmp_path / "coco" / split, 4, seed=len(split)).unlink()
        instances = {
            "images": [{"id": i, "file_name": f"{i:03}.png"} for i in range(4)],
            "categories": [{"id": 90, "name": "square"}, {"id": 7, "name": "disc"}],
            "annotations": [
                {"id": n, "image_id": image, "category_id": category, "bbox": [0, 0, 160, 120]}
                for n, (image, category) in enumerate([(1, 90), (2, 7), (3, 90), (3, 7)])
            ],
        }
        (tmp_path / f"coco/annotations/instances_{split}.json").write_text(json.dumps(instances))
    assignments = ["backbone.sizes=[64, 80]", "attention.width=16", "training.epochs=1"]
    status, _, stderr = run_cli(
        *["train", "tag", tmp_path / "coco", "--split", "train", "--out", tmp_path / "model"],
        *["--preset", "paper", "--config", ROOT / "recipes" / "rarl-coco.toml"],
        *[f"--set={assignment}" for assignment in assignments],
    )
    assert status == 0, stderr
    _, stdout, _ = run_cli(
        "eval", tmp_path / "model", tmp_path / "coco", "--split=val", "--threshold=0.1", "--json"
    )
    # After one epoch both scores are about 0.5, and half of the targets are positive.
    assert json.loads(stdout)["at_top_3"] == pytest.approx(
        {"CP": 0.5, "CR": 1, "CF1": 2 / 3, "OP": 0.5, "OR": 1, "OF1": 2 / 3}
    )


@pytest.mark.slow
def test_real_photographs_are_tagged_and_pointed_at(tmp_path):
    data = ROOT.parent / "shared" / "data" / "voc07-small"
    if not data.exists():
        pytest.skip("needs ../shared/data")
    model = foveate.train(
        "tag",
        data,
        out=tmp_path,
        size=112,
        settings={"training.epochs": 3, "glimpses.mode": "never"},
    )
    evaluation = model.evaluate(data, split="val")
    assert evaluation.mean_ap > 0.7
    assert evaluation.pointing > 0.7  # Always pointing at the center scores 0.64.


def test_validation_without_positives_gives_default_thresholds(train_tiny, tmp_path, capsys):
    validation = write_tag_dataset(tmp_path / "validation", 4, seed=2)
    draw_tag_image().resize((90, 70)).save(validation.with_name("000.png"))
    validation.write_text("image,square,disc\n000.png,0,0\n")
    model = train_tiny(val=validation)
    assert dict(model.thresholds) == {"square": 0.5, "disc": 0.5}
    assert model.evaluate_validation() is None
    assert "threshold is 0.5" in capsys.readouterr().err


def test_copies_in_class_directories_are_trained_as_one_image(train_tiny, tmp_path, monkeypatch):
    samples = open_dataset(write_tag_dataset(tmp_path / "photos", 16)).samples
    tags_by_name = {sample.path.name: sample.tags for sample in samples if sample.tags}
    for name, tags in tags_by_name.items():
        for tag in tags:
            (tmp_path / "classes" / tag).mkdir(parents=True, exist_ok=True)
            shutil.copy(tmp_path / "photos" / name, tmp_path / "classes" / tag)
    create_objective = Mock(wraps=TagObjective)
    monkeypatch.setattr("foveate.tasks.tag.fit.TagObjective", create_objective)
    train_tiny(data=tmp_path / "classes")
    _, _, training, validation = create_objective.call_args_list[0].args
    trained_tags = [(x.path.name, x.tags) for x in training.samples + validation.samples]
    assert sorted(trained_tags) == sorted(tags_by_name.items())
