"""Migrations of saved models. Each migration converts one format version to the next."""

import re
from collections.abc import Callable, Mapping
from typing import Any

Manifest = dict[str, Any]
"""The content of model.json."""

KeyRenames = tuple[tuple[str, str], ...]
"""Pairs of a regular expression and its replacement, applied in order to each `group/name` key."""

_RECURRENT_ATTENTION_RENAMES: KeyRenames = (
    (r"\.standardise_cells\.", ".patch_standardizer."),
    (r"\.standardise_summary\.", ".global_standardizer."),
    (r"\b(heads\.\d+)\.embed\.", r"\1.region_projection."),
    (r"\b(heads\.\d+)\.classify\.", r"\1.classifier."),
    (r"\.evidence\.whole\.", ".evidence.global_classifier."),
    (r"\.evidence\.cells\.", ".evidence.patch_classifier."),
    (r"\.evidence\.non_linear\.", ".evidence.patch_mlp."),
    (r"\.policy\.mean\.", ".policy.mean_head."),
    (r"\.policy\.request\.", ".policy.class_query."),
    (r"\.policy\.sharpness$", ".policy.logit_scale"),
    (r"\.policy\.class_aversion$", ".policy.visited_class_penalty"),
    (r"\.policy\.place_aversion$", ".policy.visited_patch_penalty"),
)

_REINFORCED_ATTENTION_RENAMES: KeyRenames = (
    (r"^network/gaze\.correction\.", "network/policy.saliency_head."),
    (r"^network/gaze\.preference\.", "network/policy.window_head."),
    (r"^network/gaze\.of_picture\.", "network/policy.image_encoder."),
    (r"^network/gaze\.policy\.", "network/policy.mlp."),
    (r"^network/gaze\.", "network/policy."),
    (r"^network/metric\.centre$", "network/metric.center"),
    (r"^(network/backbone\.halves\.(?:early|late)\.\d+)\.change\.", r"\1.residual."),
)

_DUPLICATE_REMOVAL_RENAMES: KeyRenames = (
    (r"\bjudge\.assessor\.", "rescorer.network."),
    (r"\bjudge\.", "rescorer."),
    (r"\.of_cues\.", ".overlap_projection."),
    (r"\.of_class\.", ".class_embedding."),
    (r"\.of_(appearance|rank)\.", r".\1_projection."),
    (r"\.of_pairs\.", ".pair_projection."),
    (r"\brescorer\.factor\.", "rescorer.score_head."),
    (r"\brescorer\.network\.mixers\.", "rescorer.network.mlps."),
    (r"\brescorer\.network\.rescoring\.", "rescorer.network.score_head."),
    (r"\brescorer\.network\.refinement\.", "rescorer.network.box_head."),
)

_DETECTOR_RENAMES: KeyRenames = (
    (r"^network/neck\.standardiser\.", "network/neck.standardizer."),
    (r"^network/neck\.narrowing\.", "network/neck.reduction."),
    (r"^network/neck\.mix_", "network/neck.fuse_at_stride_"),
    (r"^network/neck\.unfold_16\.", "network/neck.upsample_to_stride_8."),
    (r"^network/neck\.unfold_8\.", "network/neck.upsample_to_stride_4."),
    (r"^network/neck\.(to|pixels_to)_", r"network/neck.\1_stride_"),
    (r"^(network/neck\..+)\.change\.", r"\1.residual."),
    (r"^(network/proposer\.levels\.\d+)\.reach\.", r"\1.distance_head."),
    (r"^(network/proposer\.levels\.\d+)\.classes\.", r"\1.class_head."),
)

_VALIDATION_STATISTICS_RENAMES: KeyRenames = (
    (r"^(held_out\.[\w-]+)/hits$", r"\1/true_positives"),
    (r"^(held_out\.[\w-]+)/objects$", r"\1/target_counts"),
    (r"^(held_out\.[\w-]+)/pictures$", r"\1/image_count"),
)

_FORMAT_1_KEY_RENAMES: dict[str, KeyRenames] = {
    "tag": (
        (r"^encoder/backbones\.", "backbones/"),
        (r"^held_out/truth$", "validation/targets"),
        (r"^held_out/", "validation/"),
        *_RECURRENT_ATTENTION_RENAMES,
    ),
    "classify": (
        (r"^enrolment/members$", "enrollment/example_ids"),
        (r"^enrolment/familiarities$", "enrollment/cosines"),
        (r"^enrolment/trial_cohorts$", "enrollment/cosine_cohorts"),
        (r"^enrolment/", "enrollment/"),
        *_REINFORCED_ATTENTION_RENAMES,
    ),
    "detect": (*_DETECTOR_RENAMES, *_DUPLICATE_REMOVAL_RENAMES, *_VALIDATION_STATISTICS_RENAMES),
    "dedupe": (*_DUPLICATE_REMOVAL_RENAMES, *_VALIDATION_STATISTICS_RENAMES),
}


_FORMAT_1_CLASSIFIER_PARAMETER_RENAMES = {
    "known_share": "target_recall",
    "sharpened_on": "calibration_count",
    "sharpness": "logit_scale",
    "tried_among": "validation_classes",
}


FORMAT_1_DEFAULTS: dict[str, dict[str, Any]] = {
    "tag": {
        "attention.steps": 5,
        "attention.evidence_width": 64,
        "training.min_epoch_steps": 25,
        "training.learning_rate": 2e-3,
        "training.weight_decay": 0.05,
    }
}
"""By task, the settings whose default was different in format 1."""


def _migrate_from_format_1(manifest: Manifest) -> Manifest:
    if manifest.get("task") == "classify":
        renames, parameters = _FORMAT_1_CLASSIFIER_PARAMETER_RENAMES, manifest["fitted"]
        parameters = {renames.get(key, key): value for key, value in parameters.items()}
        manifest = manifest | {"fitted": parameters}
    if preprocessing := manifest.get("preprocessing"):
        manifest = manifest | {"preprocessing": preprocessing | {"legacy_decoding": True}}
    return manifest | {"run_fingerprint": manifest.get("request", "")}


_MIGRATIONS: dict[int, Callable[[Manifest], Manifest]] = {1: _migrate_from_format_1}
_KEY_RENAMES: dict[int, dict[str, KeyRenames]] = {1: _FORMAT_1_KEY_RENAMES}

FORMAT_VERSION = len(_MIGRATIONS) + 1


def migrate_manifest(manifest: Manifest) -> Manifest:
    """Return `manifest` in the current format."""
    for version in range(manifest["format_version"], FORMAT_VERSION):
        manifest = _MIGRATIONS[version](manifest) | {"format_version": version + 1}
    return manifest


def migrate_weights[T](weights: Mapping[str, T], task: str, stored_version: int) -> dict[str, T]:
    """Return the `weights` that format `stored_version` saved for `task`, under current keys."""
    for version in range(stored_version, FORMAT_VERSION):
        for pattern, replacement in _KEY_RENAMES.get(version, {}).get(task, ()):
            weights = {re.sub(pattern, replacement, key): value for key, value in weights.items()}
    return dict(weights)
