"""`foveate cache`."""

from typing import Annotated

from typer import Option

from foveate.console import escape_control_characters, logger


def manage_cache(
    clear: Annotated[bool, Option("--clear", help="Delete every entry.")] = False,
) -> None:
    """Print the feature cache's directory and size, or clear it."""
    from foveate.cache.disk_usage import (
        evict_entries,
        get_cache_root,
        get_max_bytes,
        list_cache_files,
    )

    if clear:
        logger.info(f"Freed {evict_entries(0) / 1e9:.2f} GB.")
    file_sizes = [file.size for file in list_cache_files()]
    usage_text = f"{sum(file_sizes) / 1e9:.2f} of at most {get_max_bytes() / 1e9:g} GB"
    message = f"{get_cache_root()}: {len(file_sizes)} entries, {usage_text}."
    print(escape_control_characters(message))
