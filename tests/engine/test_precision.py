from types import SimpleNamespace

import pytest
import torch
from tag_data import write_tag_dataset

import foveate
from foveate.engine import precision as precision_module
from foveate.engine.checkpoint import Checkpoint, CheckpointStore
from foveate.engine.precision import confirm_precision, resolve_precision
from foveate.engine.settings import DEFAULT_BACKBONE
from foveate.engine.trainer import Trainer
from foveate.models import timing
from foveate.models.backbone import Backbone
from foveate.models.onnx_transformer import OnnxTransformer

SOURCES = [(index, frozenset({str(index % 4)})) for index in range(40)]
CPU = torch.device("cpu")
TRAINING_OPTIONS = {
    "size": 56,
    "settings": {"training": {"epochs": 1, "min_epoch_steps": 1}},
    "device": "cpu",
}


class FakeExtractor:
    """Embeds an index in one of four clusters. In a lower precision it adds noise."""

    device, cpu_bfloat16 = CPU, False
    views = (SimpleNamespace(size=28),)

    def __init__(self, int8_noise_std=0.05, can_quantize=True, can_run_int8=True):
        torch.manual_seed(0)
        exact = torch.randn(40, 64) + 2 * torch.randn(4, 64).repeat(10, 1)
        noise = exact.std() * torch.randn(40, 64)
        noise_stds = {"float": 0, "bfloat16": 0.01, "int8": int8_noise_std}
        self.embeddings = {name: exact + std * noise for name, std in noise_stds.items()}
        self.can_quantize, self.precision = can_quantize, "float"
        self.can_run_int8 = can_run_int8

    @property
    def has_int8_failed(self):
        return self.precision == "int8" and not self.can_run_int8

    def get_backbone(self, size=None):
        return self

    def set_precision(self, precision):
        self.precision = precision

    def embed_images(self, indices):
        return self.embeddings[self.precision][list(indices)]


@pytest.fixture
def trainer(tmp_path):
    return Trainer(CPU, CheckpointStore(tmp_path))


@pytest.fixture(autouse=True)
def seconds(monkeypatch):
    """The timings of a CPU that supports every precision, and is fastest in int8."""
    seconds = {"float": 1.0, "bfloat16": 2.0, "int8": 0.5}
    monkeypatch.setattr(precision_module, "has_fast_int8", lambda _: True)
    monkeypatch.setattr(precision_module, "has_fast_bfloat16", lambda _: True)
    monkeypatch.setattr(precision_module, "get_seconds_by_precision", lambda *_: seconds)
    return seconds


@pytest.mark.parametrize(
    ("timings", "int8_noise_std", "expected"),
    [
        ({}, 0.05, "int8"),
        ({}, 0.6, "float"),
        ({"int8": 0.95}, 0.05, "float"),
        ({"bfloat16": 0.4}, 0.05, "bfloat16"),
        ({"bfloat16": 0.6}, 0.6, "bfloat16"),
    ],
)
def test_fastest_accurate_precision_is_selected(
    trainer, seconds, timings, int8_noise_std, expected
):
    seconds |= timings
    extractor = FakeExtractor(int8_noise_std)
    assert resolve_precision("auto", extractor, trainer, SOURCES) == expected
    assert extractor.precision == expected


@pytest.mark.parametrize("int8_noise_std", [0, 1e-4])  # Float differs slightly between runtimes.
def test_failed_int8_is_not_selected(trainer, int8_noise_std):
    extractor = FakeExtractor(int8_noise_std, can_run_int8=False)
    assert resolve_precision("auto", extractor, trainer, SOURCES) == "float"


def test_int8_without_a_timing_is_not_selected(trainer, seconds):
    del seconds["int8"]
    assert resolve_precision("auto", FakeExtractor(), trainer, SOURCES) == "float"


@pytest.mark.usefixtures("empty_cache")
def test_failed_int8_timing_is_omitted_and_not_cached(monkeypatch):
    def fail_encoding(transformer, *_):
        transformer.has_failed = True

    monkeypatch.setattr(OnnxTransformer, "prepare_model", lambda self: not self.has_failed)
    monkeypatch.setattr(OnnxTransformer, "encode_images", fail_encoding)
    backbone = Backbone(DEFAULT_BACKBONE, image_size=28, pretrained=False, depth=1)
    assert timing.get_seconds_by_precision(backbone, ["float", "int8"]).keys() == {"float"}
    expected = {"float": 1.0, "int8": 0.5}
    monkeypatch.setattr(timing, "measure_seconds", lambda *_: expected)
    assert timing.get_seconds_by_precision(backbone, ["float", "int8"]) == expected


def test_resumed_run_keeps_its_precision_when_timings_change(trainer, seconds, tmp_path):
    assert resolve_precision("auto", FakeExtractor(), trainer, SOURCES) == "int8"
    trainer.checkpoints.save("training", Checkpoint("", is_time_limited=False))
    seconds["int8"] = 3.0
    extractor, resumed_trainer = FakeExtractor(), Trainer(CPU, CheckpointStore(tmp_path))
    assert resolve_precision("auto", extractor, resumed_trainer, SOURCES) == "int8"
    assert extractor.precision == "int8"


def test_backbone_that_cannot_be_quantized_uses_float(trainer):
    extractor = FakeExtractor(can_quantize=False)
    assert resolve_precision("auto", extractor, trainer, SOURCES) == "float"
    with pytest.raises(foveate.FoveateError) as raised:
        resolve_precision("int8", extractor, trainer, SOURCES)
    assert raised.value.subject == "setting backbone.precision"


@pytest.mark.usefixtures("empty_cache")
def test_machine_is_timed_once_for_each_thread_count(monkeypatch):
    backbone, calls = Backbone(DEFAULT_BACKBONE, image_size=28, pretrained=False, depth=1), []
    monkeypatch.setattr(timing, "measure_seconds", lambda *x: calls.append(x) or {"float": 1.0})
    for thread_count, expected_count in ((1, 1), (1, 1), (2, 2)):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=thread_count: count)
        assert timing.get_seconds_by_precision(backbone, ["float"]) == {"float": 1.0}
        assert len(calls) == expected_count


@pytest.mark.parametrize(
    ("int8_errors", "float_errors", "expected"),
    [
        ([], [], "int8"),
        (range(8), range(5, 11), "int8"),
        (range(9), [0, 1], "float"),
    ],
)
def test_precision_is_confirmed_unless_it_adds_errors(int8_errors, float_errors, expected):
    extractor, errors = FakeExtractor(), {"int8": int8_errors, "float": float_errors}
    extractor.set_precision("int8")

    def find_errors():
        return torch.tensor([index in errors[extractor.precision] for index in range(100)])

    assert confirm_precision("int8", extractor, find_errors) == extractor.precision == expected


def test_tagger_is_saved_in_float_if_int8_is_not_confirmed(tmp_path, monkeypatch):
    def confirm_with_int8_errors(precision, extractor, find_errors):
        def find_more_errors():
            return find_errors().repeat(5, 1) | (extractor.get_backbone().precision == "int8")

        assert precision == "int8"
        return confirm_precision(precision, extractor, find_more_errors)

    monkeypatch.setattr(precision_module, "_is_accurate", lambda *_: True)
    monkeypatch.setattr("foveate.tasks.tag.fit.confirm_precision", confirm_with_int8_errors)
    labels = write_tag_dataset(tmp_path / "data", 12)
    model = foveate.train("tag", labels, out=tmp_path / "model", **TRAINING_OPTIONS)
    loaded = foveate.load(tmp_path / "model", device="cpu")
    image_path = next(tmp_path.rglob("*.png"))
    assert loaded.settings.backbone.precision == "float"
    assert loaded.predict(image_path).scores == model.predict(image_path).scores


def test_second_training_runs_no_backbone_pass_and_keeps_its_precision(tmp_path, monkeypatch):
    labels = write_tag_dataset(tmp_path / "data", 12)
    first = foveate.train("tag", labels, out=tmp_path / "first", **TRAINING_OPTIONS)
    monkeypatch.setattr(Backbone, "forward", None)
    foveate.train(
        "tag", labels, out=tmp_path / "second", report=tmp_path / "r.html", **TRAINING_OPTIONS
    )
    stored = foveate.load(tmp_path / "second").settings.backbone.precision
    assert stored == first.settings.backbone.precision != "auto"
