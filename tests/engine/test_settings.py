import tomllib

import pytest

import foveate
from foveate.engine.settings import parse_assignments
from foveate.tasks.tag import TAG


@pytest.mark.parametrize("preset", TAG.presets)
def test_printed_settings_read_back_as_the_same_preset(preset):
    printed = foveate.config("tag", preset)
    assert TAG.resolve_settings("default", tomllib.loads(printed)) == TAG.resolve_settings(preset)
    lines = printed.splitlines()
    assert all(lines[i - 1][0] == "#" for i, line in enumerate(lines) if " = " in line)


def test_assignments_override_only_the_named_settings():
    overrides = parse_assignments(["policy.kind=random", "attention.scales=[0.2, 0.4]"])
    settings = TAG.resolve_settings("paper", overrides)
    assert (settings.policy.kind, settings.attention.scales) == ("random", (0.2, 0.4))
    assert settings.policy.reward == "terminal"


@pytest.mark.parametrize(
    ("assignment", "subject", "detail"),
    [
        ("attention.stepz=3", "setting attention.stepz", "no such setting"),
        ("attention.bins=0", "setting attention.bins", "greater than 0"),
        ("attention.evidence=false", "settings", "policy.kind"),
        ("steps", "--set steps", "KEY=VALUE"),
    ],
)
def test_error_names_the_invalid_setting(assignment, subject, detail):
    with pytest.raises(foveate.FoveateError, match=detail) as raised:
        TAG.resolve_settings("default", parse_assignments([assignment]))
    assert raised.value.subject == subject
