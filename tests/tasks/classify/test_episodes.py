import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from classify_data import CLASS_NAMES, write_classify_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from foveate import FoveateError
from foveate.tasks.classify.episodes import EpisodeSampler, sample_evaluation_episodes
from foveate.tasks.classify.examples import Example


@given(st.lists(st.integers(1, 9), min_size=2, max_size=8), st.integers(1, 3))
@settings(max_examples=30, deadline=None, derandomize=True)
def test_no_example_is_both_support_and_query(counts, shot):
    all_labels = torch.arange(len(counts) + 2).repeat_interleave(torch.tensor([*counts, 4, 4]))
    [(indices, labels, count)] = EpisodeSampler(all_labels, 3, shot, 5).sample_episodes(1, 0)
    assert len(indices.unique()) == len(indices)
    assert set(Counter(labels[:count].tolist()).values()) == {shot}
    assert set(labels[count:].tolist()) == set(labels[:count].tolist())
    assert len(torch.stack([all_labels[indices], labels]).unique(dim=1).T) == len(labels.unique())


def test_no_image_gives_a_class_both_support_and_queries():
    boxes = [Example(Path(str(i % 3)), None, f"class {i // 12}", str(i), str(i)) for i in range(24)]
    for indices, labels, count in sample_evaluation_episodes(boxes, 2, 2, 30, 0, Path()):
        pairs = [(label, boxes[i].path) for i, label in zip(indices, labels.tolist(), strict=True)]
        assert not {*pairs[:count]} & {*pairs[count:]}
        assert {*labels[count:].tolist()} == {0, 1}
    with pytest.raises(FoveateError, match=r"class 0 \(3\)"):
        sample_evaluation_episodes(boxes, 2, 3, 30, 0, Path())


def test_episodes_repeat_and_a_model_ties_with_itself(run_cli, classifier_directory, unseen_images):
    options = "--way", 4, "--shot", 2, "--episodes", 20, "--against", classifier_directory, "--json"
    first, second = (
        run_cli("eval", classifier_directory, unseen_images, *options)[1] for _ in range(2)
    )
    metrics = json.loads(first)
    assert first == second
    assert metrics["accuracy"] > 0.9
    assert metrics["gain"] == {"accuracy": 0, "interval": 0}


def test_episodes_are_seeded_and_paired(run_cli, classifier_directory, train_classifier, tmp_path):
    """The weak model's tiny window shows the color but not the shape."""
    tiny_window = {"attention": {"reaches": [], "fixed_window": 0.04}}
    train_classifier(dict.fromkeys(CLASS_NAMES[:2], 1), tiny_window)
    data = write_classify_dataset(
        tmp_path / "new", dict.fromkeys([*CLASS_NAMES[:3], *CLASS_NAMES[6:9]], 8), seed=1
    )

    def evaluate_model(model, *options):
        return json.loads(run_cli("eval", model, data, "--way", 5, "--json", *options)[1])

    strong, weak = evaluate_model(classifier_directory), evaluate_model(tmp_path / "model")
    paired = evaluate_model(classifier_directory, "--against", tmp_path / "model")
    reseeded, gain = evaluate_model(tmp_path / "model", "--seed", 1), paired["gain"]
    assert paired["against"] == weak["steps"][-1] != reseeded["steps"][-1]
    assert gain["accuracy"] == pytest.approx(strong["accuracy"] - weak["accuracy"], abs=1e-5)
    assert gain["accuracy"] > gain["interval"] > 0
    assert "before attention" in run_cli("eval", classifier_directory, data, "--way", 2)[1]
