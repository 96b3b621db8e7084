import random
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveate.data.dataset import Dataset, Sample
from foveate.data.splits import (
    select_evaluation_split,
    select_training_splits,
    split_off_validation,
)
from foveate.errors import FoveateError


def create_dataset(samples):
    return Dataset(Path("data"), "table", (), tuple(samples))


def create_split_dataset(*splits):
    """Return samples named 0, 1, 2..., each in the space-separated splits of its argument."""
    return create_dataset(
        Sample(Path(str(n)), splits=frozenset(s.split())) for n, s in enumerate(splits)
    )


def create_tagged_dataset(tag_sets):
    return create_dataset(Sample(Path(str(n)), frozenset(tags)) for n, tags in enumerate(tag_sets))


def join_names(dataset):
    return None if dataset is None else "".join(map(str, dataset.paths))


def count_tags(dataset):
    return Counter(tag for sample in dataset.samples for tag in sample.tags)


@pytest.mark.parametrize(
    ("splits", "requested", "expected"),
    [
        (["", ""], None, ("01", None)),
        (["train", "valid", "test", ""], None, ("0", "1")),
        (["train val", "val", "train test", "val test"], None, ("0", "1")),
        (["trainval", "trainval val", "test"], None, ("0", "1")),
        (["", "validation", "test"], None, ("0", "1")),
        (["val", "test"], None, ("0", None)),
        (["train trainval", "val trainval", "test"], "trainval", ("01", None)),
        (["train", "valid"], "val", ("1", None)),
    ],
)
def test_training_uses_the_declared_splits(splits, requested, expected):
    assert (
        tuple(map(join_names, select_training_splits(create_split_dataset(*splits), requested)))
        == expected
    )


@pytest.mark.parametrize(("splits", "requested"), [(["train", "test"], "Test"), (["test"], None)])
def test_training_on_the_test_split_is_rejected(splits, requested):
    with pytest.raises(FoveateError) as raised:
        select_training_splits(create_split_dataset(*splits), requested)
    assert "test split" in raised.value.cause
    assert "--split" in raised.value.remedy


@pytest.mark.parametrize(
    ("splits", "requested", "expected"),
    [
        (["train", "valid", "test"], None, ("2", "test")),
        (["train", "valid"], None, ("1", "valid")),
        (["train", ""], None, ("01", None)),
        (["train", "test"], "train", ("0", "train")),
    ],
)
def test_evaluation_prefers_test_then_validation(splits, requested, expected):
    selected, name = select_evaluation_split(create_split_dataset(*splits), requested)
    assert (join_names(selected), name) == expected


def test_unknown_split_error_lists_the_available_splits():
    with pytest.raises(FoveateError) as raised:
        select_evaluation_split(create_split_dataset("train", "test"), "dev")
    assert "'dev'" in raised.value.cause
    assert "test, train" in raised.value.remedy


@settings(max_examples=40, deadline=None, database=None)
@given(st.lists(st.sets(st.sampled_from("abcdefgh")), max_size=30), st.floats(0, 1), st.integers())
def test_holdout_partitions_the_samples_and_keeps_every_tag_in_training(tag_sets, fraction, seed):
    dataset = create_tagged_dataset(tag_sets)
    training, validation = split_off_validation(dataset, fraction, seed)
    assert sorted(training.paths + validation.paths) == sorted(dataset.paths)
    assert count_tags(training).keys() == count_tags(dataset).keys()


def test_holdout_is_seeded_and_stratified_by_tag():
    generator = random.Random(0)
    rates = {"a": 0.5, "b": 0.2, "c": 0.05, "d": 0.01}
    dataset = create_tagged_dataset(
        {t for t in rates if generator.random() < rates[t]} for _ in range(1000)
    )
    _, validation = split_off_validation(dataset, 0.2, seed=1)
    assert len(validation) == 200
    for tag, count in count_tags(dataset).items():
        assert count_tags(validation)[tag] == pytest.approx(0.2 * count, abs=3)
    assert validation == split_off_validation(dataset, 0.2, seed=1)[1]
    assert validation != split_off_validation(dataset, 0.2, seed=2)[1]
