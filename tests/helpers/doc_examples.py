"""The examples in the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_examples(page):
    """Blocks marked `py` need a user's own detector or much time, and are not run."""
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
