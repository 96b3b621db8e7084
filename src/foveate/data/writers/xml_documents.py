"""Building XML documents that contain class names."""

import re
from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from foveate.errors import FoveateError

_INVALID_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def check_xml_class_names(classes: Iterable[str]) -> None:
    if invalid_name := next(filter(_INVALID_CHARACTER.search, classes), None):
        cause = "has a control character that XML cannot store"
        raise FoveateError(f"the class {invalid_name!r}", cause, "Rename the class")


def append_fields(parent: Element, **fields: object) -> None:
    for tag, value in fields.items():
        SubElement(parent, tag).text = str(value)


def append_element(parent: Element, tag: str, **attributes: object) -> Element:
    return SubElement(parent, tag, {name: str(value) for name, value in attributes.items()})


def encode_xml(root: Element) -> bytes:
    indent(root)
    return tostring(root, "utf-8") + b"\n"
