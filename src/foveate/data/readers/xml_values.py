"""Parsing text and numbers from XML elements and attributes."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from foveate.data.limits import MAX_COORDINATE
from foveate.errors import FoveateError


def get_element_text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def parse_element_number(
    file: Path, element: Element, path: str, default: float = math.nan
) -> float:
    text = get_element_text(element, path)
    cause = f"<{path}> is {text!r}" if text else f"an <{element.tag}> has no <{path}>"
    return _parse_number(file, text or default, cause)


def parse_attribute_number(
    location: str, element: Element, name: str, default: float = math.nan
) -> float:
    text = element.get(name, "").strip()
    cause = f"{name}={text!r}" if text else f"no {name}"
    return _parse_number(location, text or default, f"a <{element.tag}> has {cause}")


def _parse_number(location: str | Path, text: str | float, cause: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not abs(number) <= MAX_COORDINATE:
        raise FoveateError(location, cause, "Use a number of pixels, such as 48 or 48.5")
    return number
