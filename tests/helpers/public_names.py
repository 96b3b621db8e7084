"""The names that the installed Foveate exposes, by owner.

At a release, record those that its docs show:

    python tests/helpers/public_names.py EXTRACTED_FIXTURES DOCS_ROOT > released-names.json
"""

import dataclasses
import inspect
import json
import re
import sys
import tomllib
from pathlib import Path

from typer.main import get_command

import foveate
import foveate.nn
from foveate.api import TASKS, get_task
from foveate.cli import app


def list_keys(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in list_keys(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {k for key, item in items for k in (prefix + key, *list_keys(item, f"{prefix}{key}."))}


def list_parameters(function):
    return set(inspect.signature(function).parameters) - {"self"}


def list_members(value):
    """Public attributes, and `method(parameter` for each parameter of a method."""
    value_type = value if inspect.isclass(value) else type(value)
    names = {name for name in dir(value) if not name.startswith("_")}
    names |= (
        {field.name for field in dataclasses.fields(value_type)}
        if dataclasses.is_dataclass(value_type)
        else set()
    )
    for name in [*names, "__call__"]:
        if inspect.isfunction(method := getattr(value_type, name, None)):
            names |= {f"{name}({parameter}" for parameter in list_parameters(method)}
    return names


def collect_model_names(task, directory):
    model, inputs = foveate.load(directory / "model", device="cpu"), directory / "inputs"
    names = {f"{task} model": list_members(model)}
    if task == "dedupe":
        evaluation = model.evaluate(inputs / "truth.json", candidates=inputs / "raw.json")
    else:
        results = list(model.predict(inputs, threshold=0))
        names[f"{task} result"] = list_members(results[0])
        names[f"{task} result JSON"] = list_keys([result.to_json() for result in results])
        evaluation = model.evaluate(inputs)
    names[f"{task} evaluation"] = {name for name in dir(evaluation) if not name.startswith("_")}
    return names | {f"{task} evaluation JSON": list_keys(evaluation.to_json())}


def collect_public_names(fixture_root):
    commands = get_command(app).commands
    names = {"commands": set(commands), "foveate": set(foveate.__all__)}
    for name, command in commands.items():
        names[f"foveate {name}"] = {flag for option in command.params for flag in option.opts}
    for name in set(foveate.__all__) - {"FoveateError"}:
        names[f"foveate.{name}"] = list_parameters(getattr(foveate, name))
    names["foveate.nn"] = set(foveate.nn.__all__)
    for name in foveate.nn.__all__:
        if callable(value := getattr(foveate.nn, name)):
            declared = {member for member in vars(value) if not member.startswith("_")}
            names[f"foveate.nn.{name}"] = list_parameters(value) | declared
    for task in TASKS:
        names[f"{task} presets"] = set(get_task(task).presets)
        names[f"{task} settings"] = list_keys(tomllib.loads(foveate.config(task)))
        names |= collect_model_names(task, fixture_root / task)
    check_result = foveate.check(fixture_root / "tag" / "inputs")
    return names | {"check JSON": list_keys(check_result.to_json())}


def main(fixture_root, docs_root):
    pages = [docs_root / "README.md", *docs_root.glob("docs/*.md")]
    text = "\n".join(page.read_text("utf-8") for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    words = set(re.findall(r"\w+", code))
    members = set(re.findall(r"(?:model|result|\))\.(\w+)", code)) | set(
        re.findall(r"(\w+)\(", code)
    )
    members |= {"classes", "thresholds", "history"}

    def is_shown(owner, name):
        """The docs promise every flag, every keyword of `train`, and what the commands print."""
        if re.search(r"^foveate |^foveate.train|settings|JSON|presets", owner):
            return True
        member, *parameters = name.split("(")
        is_model_member = owner.endswith(("model", "evaluation"))
        return member in (members if is_model_member else words) and words.issuperset(parameters)

    documented = {
        owner: sorted(name for name in names if is_shown(owner, name))
        for owner, names in sorted(collect_public_names(fixture_root).items())
    }
    lines = [f"  {json.dumps(k)}: {json.dumps(names)}" for k, names in documented.items() if names]
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
