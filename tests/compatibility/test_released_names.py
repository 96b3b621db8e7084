"""Every name that the docs of a release showed still exists."""

import json

from public_names import collect_public_names
from saved_predictions import FIXTURE_DIRECTORY

# The docs showed members of these classes but not the class names, which may therefore change.
RENAMED_OWNERS = {"foveate.nn.Gaze": "foveate.nn.AttentionPolicy"}


def test_no_released_name_has_disappeared(fixture_root):
    released = json.loads((FIXTURE_DIRECTORY / "released-names.json").read_text())
    released = {RENAMED_OWNERS.get(owner, owner): names for owner, names in released.items()}
    current = collect_public_names(fixture_root)
    missing = {owner: set(names) - current.get(owner, set()) for owner, names in released.items()}
    assert {owner: names for owner, names in missing.items() if names} == {}
