from pathlib import Path
from statistics import fmean

import pytest
import torch
from classify_data import (
    CLASS_NAMES,
    CLASSIFY_SETTINGS,
    SHORT_TRAINING_SETTINGS,
    write_classify_dataset,
)

import foveate
from foveate import FoveateError
from foveate.engine.checkpoint import CheckpointStore
from foveate.engine.settings import read_toml
from foveate.models.backbone import Backbone
from foveate.nn import ReinforcedAttention
from foveate.tasks.classify import CLASSIFY
from foveate.tasks.classify.network import create_network
from foveate.tasks.classify.objective import ExampleSource

RECIPES = sorted((Path(__file__).parents[3] / "recipes").glob("rap-*.toml"))
SMALL_PAPER = {
    "backbone.sizes": [32],
    "attention.steps": 2,
    "policy.after_epochs": 1,
    "episodes": {"way": 3, "queries": 3, "per_step": 1},
    "augmentation": {"least_area": 0.7, "jitter": 0.1},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classify_dataset(
        tmp_path_factory.mktemp("kinds") / "data", dict.fromkeys(CLASS_NAMES, 10)
    )


def merge_settings(*layers):
    return CLASSIFY.resolve_settings("default", *layers).model_dump()


@pytest.mark.parametrize(
    "overrides",
    [
        {"mode": "plain"},
        {"mode": "episodic", "attention.steps": 2},
        {"mode": "episodic", "attention.acts": "reweight"},
    ],
)
def test_enough_examples_train_attention_and_metric(overrides, data, tmp_path, capsys):
    settings = merge_settings(
        CLASSIFY_SETTINGS, SHORT_TRAINING_SETTINGS, overrides, {"policy.examples": 120}
    )
    model = foveate.train("classify", data, out=tmp_path, settings=settings)
    assert f"{overrides['mode'].capitalize()} training on" in capsys.readouterr().err
    assert {"attention", "metric"} <= model.history.keys()
    assert model.enrollment.gallery.counts.tolist() == [10] * 12
    assert model.evaluate_validation().to_json()["accuracy"] > 0.8
    image = data / CLASS_NAMES[3] / "0.png"
    assert foveate.load(tmp_path).predict(image) == model.predict(image)


def test_policy_without_improvement_is_reported_as_untrained(data, tmp_path, capsys):
    frozen = {"attention.acts": "reweight", "policy": {"examples": 120, "learning_rate": 0.0}}
    model = foveate.train(
        "classify",
        data,
        out=tmp_path,
        settings=merge_settings(CLASSIFY_SETTINGS, SHORT_TRAINING_SETTINGS, frozen),
    )
    assert len({metrics["validation_probability"] for metrics in model.history["attention"]}) == 1
    assert "stays untrained" in capsys.readouterr().err


def test_run_resumed_in_the_metric_stage_equals_an_uninterrupted_one(data, tmp_path, monkeypatch):
    settings, save = (
        merge_settings(CLASSIFY_SETTINGS, SHORT_TRAINING_SETTINGS, {"policy.examples": 120}),
        CheckpointStore.save,
    )
    foveate.train("classify", data, out=tmp_path / "complete", settings=settings)

    def save_and_interrupt(self, stage, *arguments):
        save(self, stage, *arguments)
        if stage == "metric":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointStore, "save", save_and_interrupt)
        foveate.train("classify", data, out=tmp_path / "resumed", settings=settings)
    foveate.train("classify", data, out=tmp_path / "resumed", settings=settings, resume=True)
    assert (
        len({(tmp_path / name / "model.json").read_text() for name in ("complete", "resumed")}) == 1
    )


def test_training_works_under_no_grad(data, tmp_path):
    settings = merge_settings(CLASSIFY_SETTINGS, SHORT_TRAINING_SETTINGS, {"policy.examples": 120})
    with torch.no_grad():
        assert foveate.train("classify", data, out=tmp_path, settings=settings).history["metric"]


def test_second_training_reads_all_features_from_the_cache(data, tmp_path, monkeypatch):
    foveate.train("classify", data, out=tmp_path / "first", settings=CLASSIFY_SETTINGS)
    monkeypatch.setattr(Backbone, "encode_windows", lambda *_, **__: pytest.fail("cache miss"))
    foveate.train("classify", data, out=tmp_path / "second", settings=CLASSIFY_SETTINGS)


def test_expired_time_limit_keeps_every_class(data, tmp_path, empty_cache):
    settings = merge_settings(CLASSIFY_SETTINGS, {"policy.examples": 20})
    model = foveate.train("classify", data, out=tmp_path / "m", settings=settings, time_limit=0.01)
    assert sorted(model.classes) == sorted(CLASS_NAMES)


def test_paper_preset_learns_from_scratch(tmp_path):
    """The classes are shapes, whereas an untrained network responds mostly to color."""
    for seed, split in enumerate(("train", "test")):
        write_classify_dataset(tmp_path / split, dict.fromkeys(CLASS_NAMES, 5), seed)
    rows = [f"{p},{p.parent.name.split()[1]},{p.parts[-3]}" for p in tmp_path.rglob("*.png")]
    (table := tmp_path / "shapes.csv").write_text("\n".join(["image,label,split", *sorted(rows)]))

    def train_and_evaluate(rate):
        settings = SMALL_PAPER | {"episodes.per_epoch": 20, "training.epochs": 1, "temperature": 64}
        settings |= {"backbone.learning_rate": rate, "policy.learning_rate": rate}
        out = tmp_path / f"model-{rate}"
        foveate.train("classify", table, out=out, preset="paper", settings=settings)
        return foveate.load(out).evaluate_episodes(table, way=2, episodes=30).to_json()

    untrained, trained = train_and_evaluate(1e-30), train_and_evaluate(1e-3)
    assert trained["accuracy"] > max(0.95, untrained["accuracy"] + 0.15)
    assert len(trained["steps"]) == 3


@pytest.mark.parametrize("reward_from", ["held-out", "training"])
def test_reward_images_are_disjoint_from_training_and_validation(
    reward_from, data, tmp_path, monkeypatch
):
    used = {"compute_task_loss": set(), "compute_policy_loss": set(), "validation": set()}
    load_batch, compute_embeddings = ExampleSource.load_batch, ExampleSource.compute_embeddings
    paths_by_batch = {}

    def record_batch(self, indices, augment=False):
        images = load_batch(self, indices, augment)
        paths_by_batch[id(images)] = {self.examples[index].path for index in indices}
        return images

    def record_validation(self):
        used["validation"] |= {example.path for example in self.examples}
        return compute_embeddings(self)

    def patch_loss(compute_loss):
        def record_loss(self, learner, lesson, *arguments):
            used[compute_loss.__name__] |= paths_by_batch[id(lesson.pictures)]
            return compute_loss(self, learner, lesson, *arguments)

        monkeypatch.setattr(ReinforcedAttention, compute_loss.__name__, record_loss)

    monkeypatch.setattr(ExampleSource, "load_batch", record_batch)
    monkeypatch.setattr(ExampleSource, "compute_embeddings", record_validation)
    patch_loss(ReinforcedAttention.compute_task_loss)
    patch_loss(ReinforcedAttention.compute_policy_loss)
    settings = SMALL_PAPER | {"episodes.per_epoch": 5, "training.epochs": 1}
    settings["policy.reward_from"] = reward_from
    foveate.train("classify", data, out=tmp_path, preset="paper", settings=settings)
    assert all(used.values())
    training, reward, validation = used.values()
    assert not validation & (training | reward)
    assert bool(training & reward) == (reward_from == "training")


def test_start_from_a_saved_first_stage_equals_both_stages_in_one_run(data, tmp_path):
    def train_weights(name, overrides):
        settings = SMALL_PAPER | {"episodes.per_epoch": 2, "training.epochs": 1} | overrides
        model = foveate.train(
            "classify", data, out=tmp_path / name, preset="paper", settings=settings
        )
        return model.network.trainable_modules.state_dict()

    train_weights("first", {"policy.after_epochs": 0, "attention.steps": 0})
    continued = {"policy.after_epochs": 0, "start_from": str(tmp_path / "first")}
    torch.testing.assert_close(train_weights("second", continued), train_weights("both", {}))
    with pytest.raises(FoveateError, match="another network"):
        train_weights("deeper", continued | {"backbone.name": "Conv-6"})
    with pytest.raises(FoveateError, match="--seed 0"):
        train_weights("reseeded", continued | {"training.seed": 1})


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_every_recipe_trains(recipe, data, tmp_path):
    settings = SMALL_PAPER | {"episodes.per_epoch": 1, "training.epochs": 1, "episodes.shot": 1}
    options = {"preset": "paper", "config": recipe, "settings": settings}
    foveate.train("classify", data, out=tmp_path, **options)
    model = foveate.load(tmp_path)
    assert model.settings.learner == read_toml(recipe)["learner"]
    assert len(model.predict(data / CLASS_NAMES[0] / "0.png").scores) == len(CLASS_NAMES)
    if model.settings.learner == "linear":
        with pytest.raises(FoveateError, match="fixed classes"):
            model.enroll(data)


def test_short_time_limit_with_large_validation_keeps_every_class(tmp_path, empty_cache):
    training = write_classify_dataset(tmp_path / "train", dict.fromkeys(CLASS_NAMES, 3))
    validation = write_classify_dataset(tmp_path / "val", dict.fromkeys(CLASS_NAMES, 8), seed=1)
    settings = CLASSIFY_SETTINGS | {"backbone.sizes": [224], "policy.examples": 30, "mode": "plain"}
    options = {"val": validation, "settings": settings, "time_limit": 0.01}
    model = foveate.train("classify", training, out=tmp_path / "model", **options)
    assert model.enrollment.gallery.counts.min() >= 1
    assert len(model.classes) == len(CLASS_NAMES)


def test_validation_metrics_equal_those_of_evaluate(data, tmp_path, capsys):
    training = write_classify_dataset(tmp_path / "train", dict.fromkeys(CLASS_NAMES[1:], 1), seed=1)
    model = foveate.train(
        "classify", training, val=data, out=tmp_path / "model", settings=CLASSIFY_SETTINGS
    )
    assert (
        f"only in the validation data, and are ignored: {CLASS_NAMES[0]}" in capsys.readouterr().err
    )
    assert model.evaluate_validation().confusion == model.evaluate(data).confusion


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 256}, "multiple of the patch size"),
        ({"backbone": "Conv-4", "settings": {"backbone.tune": True}}, "attention.acts=reweight"),
        ({"settings": {"temperature": 64}}, "needs the protonet learner"),
        ({"target_precision": 0.9}, "no such target"),
    ],
)
def test_invalid_options_are_rejected_before_training(options, message, data, tmp_path):
    with pytest.raises(FoveateError, match=message):
        foveate.train("classify", data, out=tmp_path, **options)


def test_small_set_weights_the_glance_if_the_window_is_uninformative(tmp_path):
    """A tiny window shows the color but not the shape."""
    tiny_window = CLASSIFY_SETTINGS | {"attention": {"reaches": [], "fixed_window": 0.04}}
    training, new = (
        write_classify_dataset(
            tmp_path / str(seed), dict.fromkeys(["red disc", "red bar"], 10), seed
        )
        for seed in range(2)
    )
    foveate.train("classify", training, out=tmp_path / "model", settings=tiny_window)
    model = foveate.load(tmp_path / "model")
    assert model.network.attention.policy.glance_share > 0
    assert model.evaluate(new).to_json()["accuracy"] == 1


@pytest.mark.parametrize("min_examples", [120, 2500])
def test_explicit_glance_share_is_not_fitted(min_examples, data, tmp_path):
    fixed = {"attention.glance_share": 0.125, "policy.examples": min_examples}
    model = foveate.train(
        "classify",
        data,
        out=tmp_path,
        settings=merge_settings(CLASSIFY_SETTINGS, SHORT_TRAINING_SETTINGS, fixed),
    )
    assert model.network.attention.policy.glance_share == 0.125


def test_default_glance_size_is_rounded_to_patches_of_16():
    backbone = {"backbone.name": "deit_tiny_patch16_224.fb_in1k"}
    network = create_network(CLASSIFY.resolve_settings("default", backbone), 2, pretrained=False)
    images = [torch.zeros(3, 90, 120, dtype=torch.uint8)]
    assert network.attention.rollout(images).maps.shape == (1, 1, 9, 9)


@pytest.mark.parametrize("learner", ["cosine", "protonet", "maml", "laplacian"])
def test_every_learner_is_calibrated(learner, data, tmp_path):
    model = foveate.train(
        "classify", data, out=tmp_path / "m", settings=CLASSIFY_SETTINGS | {"learner": learner}
    )
    new = write_classify_dataset(tmp_path / "new", dict.fromkeys(CLASS_NAMES, 4), seed=1)
    confidence = fmean(max(result.scores.values()) for result in model.predict(new))
    assert confidence == pytest.approx(model.evaluate(new).to_json()["accuracy"], abs=0.1)
