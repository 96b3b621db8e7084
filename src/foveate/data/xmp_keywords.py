"""Reading and adding the keywords of an XMP packet. All other metadata is preserved."""

from collections.abc import Iterable
from pathlib import Path
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from foveate.data.labels.documents import parse_xml
from foveate.errors import FoveateError

_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
SUBJECT = "http://purl.org/dc/elements/1.1/", "dc:subject"
HIERARCHICAL_SUBJECT = "http://ns.adobe.com/lightroom/1.0/", "lr:hierarchicalSubject"
DIGIKAM_TAGS = "http://www.digikam.org/ns/1.0/", "digiKam:TagsList"

Property = tuple[str, str]
"""A namespace, and a name with its usual prefix."""

_EMPTY_PACKET = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="Foveate">'
    f'<rdf:RDF xmlns:rdf="{_RDF}"><rdf:Description rdf:about=""/></rdf:RDF></x:xmpmeta>'
)


class XmpPacket:
    """An XMP document. `path` names its file in errors."""

    def __init__(self, path: Path, text: str = _EMPTY_PACKET) -> None:
        self._path = path
        parse_xml(path, text := text.strip("\0 \t\r\n"))  # Rejects entities and deep nesting.
        try:
            # Unlike ElementTree, a DOM keeps the prefixes, comments and processing instructions.
            self._document = minidom.parseString(text)
            self._root = self._document.getElementsByTagNameNS(_RDF, "RDF")[0]
        except (ExpatError, IndexError) as error:
            raise FoveateError(path, "is not XMP", "Repair or remove it") from error

    def has_property(self, xmp_property: Property) -> bool:
        return self._find_property(xmp_property) is not None

    def get_keywords(self, xmp_property: Property = SUBJECT) -> list[str]:
        element = self._find_property(xmp_property)
        items = (element.getElementsByTagNameNS(_RDF, "li") or [element]) if element else []
        return [text for item in items if (text := _get_text(item))]

    def add_keywords(self, xmp_property: Property, keywords: Iterable[str]) -> None:
        """Append those of `keywords` that `xmp_property` lacks. It is created if necessary."""
        existing_keywords = self.get_keywords(xmp_property)
        element = self._find_property(xmp_property) or self._create_property(xmp_property)
        arrays = [x for name in ("Bag", "Seq") for x in _find_children(element, _RDF, name)]
        if not arrays:
            cause = f"has a {xmp_property[1]} that is not an array"
            raise FoveateError(self._path, cause, "Repair or remove it")
        for keyword in dict.fromkeys(keywords):
            if keyword not in existing_keywords:
                item = self._append_rdf_element(arrays[0], "li")
                item.appendChild(self._document.createTextNode(keyword))

    def to_bytes(self) -> bytes:
        return "".join(f"{node.toxml()}\n" for node in self._document.childNodes).encode()

    def _find_property(self, xmp_property: Property) -> minidom.Element | None:
        namespace, name = xmp_property
        elements = (
            element
            for description in _find_children(self._root, _RDF, "Description")
            for element in _find_children(description, namespace, name.partition(":")[2])
        )
        return next(elements, None)

    def _create_property(self, xmp_property: Property) -> minidom.Element:
        namespace, name = xmp_property
        descriptions = _find_children(self._root, _RDF, "Description")
        parent = descriptions[0] if descriptions else self._append_rdf_element(self._root)
        element = parent.appendChild(self._document.createElementNS(namespace, name))
        element.setAttribute(f"xmlns:{name.partition(':')[0]}", namespace)
        self._append_rdf_element(element, "Bag")
        return element

    def _append_rdf_element(
        self, parent: minidom.Element, name: str = "Description"
    ) -> minidom.Element:
        prefix = f"{self._root.prefix}:" if self._root.prefix else ""
        return parent.appendChild(self._document.createElementNS(_RDF, prefix + name))


def _find_children(parent: minidom.Element, namespace: str, name: str) -> list[minidom.Element]:
    return [x for x in parent.getElementsByTagNameNS(namespace, name) if x.parentNode is parent]


def _get_text(element: minidom.Element) -> str:
    return "".join(x.data for x in element.childNodes if isinstance(x, minidom.Text)).strip()
