"""Locking, overwriting, time limits and `--resume`, through the public API."""

import itertools
from functools import partial

import pytest
import tag_data
import tiny_runs
from accelerate.tracking import GeneralTracker
from tiny_runs import TASKS, read_manifest, read_weights
from torch.optim.optimizer import register_optimizer_step_post_hook

import foveate
from foveate import FoveateError


class CallbackTracker(GeneralTracker):
    """Calls `callback` after each epoch."""

    name, requires_logging_directory, tracker = "callback", False, None

    def __init__(self, callback):
        self.callback = callback

    def log(self, values, step):
        self.callback()


@pytest.fixture
def step_clock(monkeypatch):
    """A clock on which each optimizer step takes 10 s, and nothing else takes time."""
    steps = []
    monkeypatch.setattr("foveate.distributed.get_main_process_time", lambda: 10 * len(steps))
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        yield


def test_directory_in_training_is_locked_against_every_writer(train_tiny, tagger, tmp_path):
    errors = []

    def write_concurrently():
        for write in (
            lambda: train_tiny(overwrite=True),
            lambda: train_tiny(resume=True),
            lambda: tagger.save(tmp_path / "model", overwrite=True),
        ):
            with pytest.raises(FoveateError, match="locked") as raised:
                write()
            errors.append(raised.value)

    train_tiny(track=CallbackTracker(write_concurrently))
    assert {error.subject for error in errors} == {tmp_path / "model"}
    assert len(list((tmp_path / "model").iterdir())) == 2
    train_tiny(overwrite=True)


def test_rejected_data_leaves_no_output_directory(tmp_path):
    with pytest.raises(FoveateError):
        foveate.train("tag", tmp_path / "missing.csv", out=tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_model_is_replaced_only_with_overwrite(train_tiny, tmp_path):
    train_tiny(resume=True)
    weights = read_weights(tmp_path / "model")
    with pytest.raises(FoveateError, match="--overwrite") as raised:
        train_tiny(seed=1)
    assert raised.value.subject == tmp_path / "model"
    train_tiny(resume=True)
    assert read_weights(tmp_path / "model") == weights
    train_tiny(seed=1, overwrite=True)
    assert read_weights(tmp_path / "model") != weights


def test_interrupted_run_requires_resume_with_the_same_settings(
    train_tiny, interrupt_training, tmp_path
):
    with interrupt_training():
        train_tiny()
    for options, detail in (({}, "unfinished"), ({"resume": True, "seed": 1}, "settings")):
        with pytest.raises(FoveateError, match=detail) as raised:
            train_tiny(**options)
        assert raised.value.subject == tmp_path / "model"
        assert list((tmp_path / "model").glob("*.checkpoint"))


@pytest.mark.parametrize(
    ("checkpoint_count", "tune"), [(2, False), (4, False), (5, False), (2, True)]
)
def test_resume_repeats_no_epoch_and_gives_the_same_weights(
    train_tiny, interrupt_training, tmp_path, capsys, checkpoint_count, tune
):
    train = partial(train_tiny, {"training.epochs": 4, "backbone.tune": tune}, device="cpu")
    epoch_count = sum(map(len, train(out="uninterrupted").history.values()))
    with interrupt_training(checkpoint_count):
        train()
    capsys.readouterr()
    train(resume=True)
    assert capsys.readouterr().err.count("Epoch ") == epoch_count - checkpoint_count
    assert read_weights(tmp_path / "model") == read_weights(tmp_path / "uninterrupted")
    suffixes = sorted(path.suffix for path in (tmp_path / "model").iterdir())
    assert suffixes == [".json", ".safetensors"]


def test_checkpoint_with_one_corrupt_byte_is_rejected(train_tiny, interrupt_training, tmp_path):
    with interrupt_training():
        train_tiny()
    [path] = (tmp_path / "model").glob("*.checkpoint")
    content = path.read_bytes()
    metric_offset = content.index(b"0.", content.index(b"history")) + 2
    for offset in (3, metric_offset, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        with pytest.raises(FoveateError, match="damaged") as raised:
            train_tiny(resume=True)
        assert raised.value.subject == path
    path.write_bytes(content)
    train_tiny(resume=True)


@pytest.mark.parametrize("tune", [False, True])
def test_expired_time_limit_still_gives_a_model(train_tiny, tmp_path, empty_cache, capsys, tune):
    model = train_tiny({"training.epochs": 10_000, "backbone.tune": tune}, time_limit=0.001)
    assert "time limit allows" in capsys.readouterr().err
    assert model.training_record.progress.images_omitted
    assert len(model.history["training"]) == 1
    assert set(foveate.load(tmp_path / "model").predict(tag_data.draw_tag_image()).scores) == {
        "disc",
        "square",
    }


@pytest.mark.parametrize("task", TASKS)
def test_resume_continues_a_run_that_the_time_limit_ended(task, get_tiny_run, tmp_path, capsys):
    (arguments, _, unlimited), out = get_tiny_run(task), tmp_path / "model"
    foveate.train(**arguments, out=out, time_limit=0.001)
    assert "undertrained" in capsys.readouterr().err
    foveate.load(out)
    assert "undertrained" in capsys.readouterr().err

    resumed = foveate.train(**arguments, out=out, resume=True)
    assert "undertrained" not in capsys.readouterr().err
    assert resumed.history.keys() == unlimited.history.keys()
    stages = read_manifest(out)["progress"]["stages"]
    assert all(done == planned for done, planned in stages.values())
    assert not list(out.glob("*.checkpoint"))


def test_detector_fits_its_time_limit_and_resumes_from_the_same_step(tmp_path, monkeypatch, capsys):
    arguments, out = tiny_runs.prepare_tiny_run("detect", tmp_path / "data"), tmp_path / "model"
    arguments["settings"] = arguments["settings"] | {"training.epochs": 12}
    with monkeypatch.context() as patch:
        clock = itertools.count()
        patch.setattr(
            "foveate.distributed.get_main_process_time", lambda: next(clock)
        )  # Each reading takes a second.
        limited = foveate.train(**arguments, out=out, time_limit=40)
    done, planned = read_manifest(out)["progress"]["stages"]["training"]
    assert 1 < done < planned == 12
    message = " ".join(capsys.readouterr().err.split())
    assert f"{done:g} of 12 planned epochs" in message
    assert f"AP {limited.evaluate_validation().headline()['AP']:.1%}" in message
    estimate = float(message.split("allows about ")[1].split()[0])
    assert estimate == pytest.approx(done, rel=0.3)

    resumed = foveate.train(**arguments, out=out, resume=True)
    assert len(resumed.history["training"]) == 12
    assert resumed.history["training"][0] == limited.history["training"][0]
    assert capsys.readouterr().err.count("Epoch ") == 12 - int(done) + len(resumed.history["refit"])


def test_resume_keeps_the_best_epoch_of_a_run_with_a_time_limit(
    train_tiny, interrupt_training, tmp_path
):
    """The validation tags are swapped, so the score falls as the model learns."""
    swapped = tag_data.write_tag_dataset(tmp_path / "swapped", 24, seed=1)
    rows = swapped.read_text().replace("disc", "#").replace("square", "disc").replace("#", "square")
    swapped.write_text(rows)
    settings = {"attention.steps": 5, "training": {"learning_rate": 0.01, "weight_decay": 0.05}}
    train = partial(train_tiny, settings, seed=1, val=swapped, device="cpu")
    uninterrupted = train(out="uninterrupted")
    scores = [metrics["validation_mAP"] for metrics in uninterrupted.history["training"]]
    assert scores[0] > scores[1]
    with interrupt_training():
        train(time_limit="99h")
    assert train(resume=True).history == uninterrupted.history
    assert read_weights(tmp_path / "model") == read_weights(tmp_path / "uninterrupted")


@pytest.mark.parametrize("task", ["tag", "dedupe"])
def test_repeated_time_limits_finish_and_a_short_one_loses_nothing(task, tmp_path, step_clock):
    arguments = tiny_runs.prepare_tiny_run(task, tmp_path / "data") | {"out": tmp_path / "model"}
    arguments["settings"] = arguments["settings"] | {"training.epochs": 5}
    foveate.train(**arguments, time_limit=250)
    weights = read_weights(tmp_path / "model")
    with pytest.raises(FoveateError, match="--time-limit"):
        foveate.train(**arguments, resume=True, time_limit=1)
    assert read_weights(tmp_path / "model") == weights
    for _ in range(8):
        model = foveate.train(**arguments, resume=True, time_limit=250)
        if not model.describe_undertraining():
            break
    assert len(model.history["training"]) == 5
    assert not list((tmp_path / "model").glob("*.checkpoint"))


def test_resume_keeps_the_flip_decision_that_the_time_limit_forced(tmp_path, capsys):
    arguments = tiny_runs.prepare_tiny_run("detect", tmp_path / "data") | {
        "out": tmp_path / "model"
    }
    foveate.train(**arguments, time_limit=0.001)
    assert "flips untested" in capsys.readouterr().err
    foveate.train(**arguments, resume=True)
    assert "Training: resumed" in capsys.readouterr().err


def test_resume_continues_an_undertrained_model_without_its_checkpoints(train_tiny, tmp_path):
    train_tiny(time_limit=0.001)
    for path in (tmp_path / "model").glob("*.checkpoint"):
        path.unlink()
    assert len(train_tiny(resume=True).history["training"]) == 2


def test_resume_replaces_the_report_of_an_undertrained_model_and_no_other_file(
    train_tiny, tag_test_labels, tmp_path
):
    report, other = tmp_path / "report.html", tmp_path / "notes.html"
    other.write_text("notes")
    train_tiny(time_limit=0.001, report=report)
    assert "undertrained" in report.read_text()
    foveate.report(tmp_path / "model", tag_test_labels, tmp_path / "eval.html")
    assert "undertrained" in (tmp_path / "eval.html").read_text()
    with pytest.raises(FoveateError, match="--overwrite") as raised:
        train_tiny(resume=True, report=other)
    assert raised.value.subject == other
    train_tiny(resume=True, report=report)
    assert "undertrained" not in report.read_text()
    assert other.read_text() == "notes"
