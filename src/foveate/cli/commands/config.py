"""`foveate config`."""

from foveate.cli import options as opt


def print_config(task: opt.TaskName, preset: opt.Preset = "default") -> None:
    """Print every setting of a task as commented TOML."""
    from foveate import api

    print(api.config(task, preset), end="")
