"""Formatting of the diagnostics that readers return for the user."""

from collections.abc import Callable, Sequence
from typing import Any

from foveate.console import format_items


def format_diagnostic(
    heading: str,
    items: Sequence[Any],
    remedy: str = "",
    limit: int = 5,
    format_item: Callable[[Any], str] = str,
) -> list[str]:
    """Return `["heading (count): first items. remedy."]`, or `[]` if `items` is empty."""
    if not items:
        return []
    formatted_items = [*map(format_item, items[:limit]), *items[limit:]]
    diagnostic = f"{heading} ({len(items)}): {format_items(formatted_items, limit)}."
    return [f"{diagnostic} {remedy}." if remedy else diagnostic]
