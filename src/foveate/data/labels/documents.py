"""Parsing JSON, XML and YAML within the limits of `foveate.data.limits`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

import msgspec
import numpy as np
import yaml

from foveate.data.limits import MAX_NESTING_DEPTH, MAX_YAML_ALIAS_COUNT, MAX_YAML_LENGTH
from foveate.errors import FoveateError

_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_JSON_CHUNK_SIZE = 2**22
_XML_CHUNK_SIZE = 2**18  # Bounds the elements that are built before their depth is checked.


class MalformedDocumentError(Exception):
    """A document does not match its schema. The reader converts this to a `FoveateError`."""


def parse_json[Parsed](file: Path, text: str, schema: type[Parsed]) -> Parsed:
    """Decode `text` as `schema`. Numbers may be strings, and unknown fields are ignored."""
    _check_json_depth(file, text)
    try:
        if "NaN" in text or "Infinity" in text:  # Not JSON, but Python writes them.
            return msgspec.convert(json.loads(text), schema, strict=False)
        return msgspec.json.decode(text, type=schema, strict=False)
    except (ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise MalformedDocumentError(str(error)) from error


def parse_xml(file: Path, text: str) -> Element:
    if "<!ENTITY" in text:
        cause = "declares XML entities, which are not expanded"
        raise FoveateError(file, cause, "Replace the entities with their text")
    parser: XMLPullParser[Element] = XMLPullParser(("start", "end"))
    text, depth = text.lstrip(), 0
    try:
        for start in range(0, len(text), _XML_CHUNK_SIZE):
            parser.feed(text[start : start + _XML_CHUNK_SIZE])
            parser.flush()
            for event, element in cast("Iterator[tuple[str, Element]]", parser.read_events()):
                if event == "start":
                    _check_depth(file, depth := depth + 1)
                else:
                    depth -= 1
                    # A default namespace would hide every element from a search by name.
                    element.tag = element.tag.rpartition("}")[2]
        parser.close()
    except (ParseError, ValueError, LookupError) as error:
        cause = f"cannot be read as XML ({error})"
        raise FoveateError(file, cause, "Repair or remove it") from error
    return element  # The root is the last element to end.


def parse_yaml(file: Path, text: str) -> Any:
    """Parse every scalar as a string, so that a class named "no" or "007" keeps its name."""
    if len(text) > MAX_YAML_LENGTH:
        cause = f"has more than {MAX_YAML_LENGTH:,} characters, the limit for YAML"
        raise FoveateError(file, cause, "Keep only the names and the splits in it")
    depth = alias_count = 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            alias_count += isinstance(event, yaml.AliasEvent)
            _check_depth(file, depth)
            if alias_count > MAX_YAML_ALIAS_COUNT:
                cause = f"has more than {MAX_YAML_ALIAS_COUNT:,} aliases, the limit for YAML"
                raise FoveateError(file, cause, "Replace the aliases with their values")
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise MalformedDocumentError(" ".join(str(error).split())) from error


def _check_json_depth(file: Path, text: str) -> None:
    """Check before parsing: parsers have different depth limits, and some crash beyond them."""
    delimiters = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    delimiters = delimiters.translate(None, _NON_STRUCTURAL_BYTES).replace(b'""', b"")
    deltas = np.frombuffer(re.sub(rb'"[^"]*"?', b"", delimiters).translate(_DEPTH_DELTAS), np.int8)
    depth = 0
    for start in range(0, len(deltas), _JSON_CHUNK_SIZE):
        depths = depth + deltas[start : start + _JSON_CHUNK_SIZE].cumsum()
        _check_depth(file, int(depths.max()))
        depth = int(depths[-1])


def _check_depth(file: Path, depth: int) -> None:
    if depth > MAX_NESTING_DEPTH:
        cause = f"is nested more than {MAX_NESTING_DEPTH} levels deep, the limit for a label file"
        raise FoveateError(file, cause, "Export the labels again")
