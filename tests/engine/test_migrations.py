"""Format-1 manifests, and keys of configurations that the compatibility fixtures do not have."""

import pytest

from foveate.engine.migrations import FORMAT_VERSION, migrate_manifest, migrate_weights


@pytest.mark.parametrize(
    ("task", "stored_key", "expected_key"),
    [
        ("tag", "heads.1.policy.mean.bias", "heads.1.policy.mean_head.bias"),
        ("classify", "gaze.policy.0.weight", "policy.mlp.0.weight"),
        ("classify", "gaze.of_picture.0.0.weight", "policy.image_encoder.0.0.weight"),
        (
            "classify",
            "backbone.halves.late.0.change.0.0.weight",
            "backbone.halves.late.0.residual.0.0.weight",
        ),
        ("dedupe", "judge.of_rank.bias", "rescorer.rank_projection.bias"),
        ("dedupe", "judge.of_appearance.bias", "rescorer.appearance_projection.bias"),
        ("dedupe", "judge.factor.bias", "rescorer.score_head.bias"),
    ],
)
def test_keys_are_renamed_only_from_format_1(task, stored_key, expected_key):
    weights = {f"network/{stored_key}": 1}
    assert migrate_weights(weights, task, 1) == {f"network/{expected_key}": 1}
    assert migrate_weights(weights, task, FORMAT_VERSION) == weights


def test_tagger_groups_are_renamed():
    stored_keys = "encoder/backbones.0.network.conv1.weight", "held_out/truth", "held_out/scores"
    assert migrate_weights({key: index for index, key in enumerate(stored_keys)}, "tag", 1) == {
        "backbones/0.network.conv1.weight": 0,
        "validation/targets": 1,
        "validation/scores": 2,
    }


def test_keys_of_an_unknown_task_are_unchanged():
    assert migrate_weights({"held_out/truth": 1}, "count", 1) == {"held_out/truth": 1}


def test_format_1_manifest_keeps_its_decoding_and_fingerprint():
    manifest = {"format_version": 1, "request": "abc", "preprocessing": {"levels": [0, 9]}}
    migrated = migrate_manifest(manifest)
    assert migrated["format_version"] == FORMAT_VERSION
    assert migrated["run_fingerprint"] == "abc"
    assert migrated["preprocessing"] == {"levels": [0, 9], "legacy_decoding": True}
    assert manifest == {"format_version": 1, "request": "abc", "preprocessing": {"levels": [0, 9]}}


def test_format_1_manifest_needs_no_preprocessing_or_fingerprint():
    migrated = migrate_manifest({"format_version": 1, "preprocessing": None})
    assert (migrated["preprocessing"], migrated["run_fingerprint"]) == (None, "")


def test_current_manifest_is_unchanged():
    manifest = {"format_version": FORMAT_VERSION, "preprocessing": {"levels": None}}
    assert migrate_manifest(dict(manifest)) == manifest
