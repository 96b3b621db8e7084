"""Pre-labels as keywords in XMP sidecars. Another program's sidecar is never replaced."""

import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from foveate.console import format_items, track_progress
from foveate.data.image_io.decoding import read_xmp
from foveate.data.labels.text import decode_text_file
from foveate.data.prelabel import Prelabel
from foveate.data.xmp_keywords import DIGIKAM_TAGS, HIERARCHICAL_SUBJECT, SUBJECT, XmpPacket
from foveate.errors import FoveateError
from foveate.files import check_writable, replace_atomically


@dataclass(frozen=True)
class SidecarWriter:
    """Writes a sidecar for each image under `directory`.

    Attributes:
        overwrite: Replace the sidecars that Foveate wrote and no other program has saved since.
        merge: Add the keywords to every other existing sidecar.
        uses_stem: Name the sidecar of a.jpg a.xmp, instead of a.jpg.xmp.
    """

    directory: Path
    overwrite: bool
    merge: bool
    uses_stem: bool

    def check_sidecars(self, image_paths: Collection[Path]) -> None:
        """Raise unless the sidecar of each of `image_paths` can be written."""
        sidecars = self._group_images_by_sidecar(image_paths)
        for directory in {sidecar.parent for sidecar in sidecars}:
            check_writable(directory, directory, "--out")
        kept_sidecars = [sidecar for sidecar in sidecars if self._is_kept(sidecar)]
        if kept_sidecars and not self.merge:
            cause = f"already has the sidecars {format_items([x.name for x in kept_sidecars], 3)}"
            remedy = (
                "Pass --merge to add the keywords to them. "
                "--overwrite replaces only sidecars that Foveate wrote"
            )
            raise FoveateError(self.directory, cause, remedy)
        for sidecar in kept_sidecars:
            _merge_keywords(sidecar, ())

    def write_sidecars(self, prelabels: Mapping[Path, Prelabel], all_paths: Iterable[Path]) -> None:
        """Write the sidecars of `prelabels`. `all_paths` also has the unreadable images."""
        sidecars = self._group_images_by_sidecar({*all_paths, *prelabels})
        with track_progress("Writing sidecars", len(sidecars)) as advance:
            for sidecar, paths in sidecars.items():
                if paths := [path for path in paths if path in prelabels]:
                    keywords = [name for path in paths for name in prelabels[path].names]
                    self._write_sidecar(sidecar, paths[0], keywords)
                advance(1)

    def _write_sidecar(self, sidecar: Path, image_path: Path, keywords: list[str]) -> None:
        if self._is_kept(sidecar):
            packet = _merge_keywords(sidecar, keywords)
        else:
            # Photo managers prefer a sidecar's keywords, which would hide the image's own.
            flat_keywords, hierarchical_keywords = _read_embedded_keywords(image_path)
            flat_keywords += keywords
            packet = _create_packet(sidecar, flat_keywords, hierarchical_keywords + keywords)
        with replace_atomically(sidecar.resolve(), durable=sidecar.exists()) as temporary_path:
            temporary_path.write_bytes(packet.to_bytes())
            if sidecar.exists():
                shutil.copymode(sidecar, temporary_path)

    def _is_kept(self, sidecar: Path) -> bool:
        """Whether `sidecar` exists, and its content must be preserved."""
        return os.path.lexists(sidecar) and not (self.overwrite and _is_own_sidecar(sidecar))

    def _group_images_by_sidecar(self, image_paths: Collection[Path]) -> dict[Path, list[Path]]:
        """An image inside `directory` has its sidecar beside it. The others' tree is mirrored."""
        directory = Path(os.path.abspath(self.directory))  # noqa: PTH100
        real_directory = directory.resolve()
        # A directory of images may be inside `directory` only through a link, in either direction.
        parents = {x: Path(os.path.abspath(x)) for x in {path.parent for path in image_paths}}  # noqa: PTH100
        outside_parents = [
            parent
            for parent in parents.values()
            if not parent.is_relative_to(directory)
            and not parent.resolve().is_relative_to(real_directory)
        ]
        root = Path(os.path.commonpath(outside_parents or [directory]))
        mirrored_parents = {x: directory / x.relative_to(root) for x in outside_parents}
        sidecars = defaultdict(list)
        for path in sorted(image_paths):
            parent = mirrored_parents.get(parents[path.parent], path.parent)
            sidecars[parent / f"{path.stem if self.uses_stem else path.name}.xmp"].append(path)
        return sidecars


def _create_packet(path: Path, keywords: list[str], hierarchical_keywords: list[str]) -> XmpPacket:
    packet = XmpPacket(path)
    packet.add_keywords(SUBJECT, keywords)
    packet.add_keywords(HIERARCHICAL_SUBJECT, hierarchical_keywords)
    return packet


def _merge_keywords(sidecar: Path, keywords: Collection[str]) -> XmpPacket:
    """Return the packet of `sidecar`, with `keywords` in each list that a program may prefer."""
    packet = XmpPacket(sidecar, decode_text_file(sidecar)[0])
    for xmp_property in (SUBJECT, HIERARCHICAL_SUBJECT, DIGIKAM_TAGS):
        if packet.has_property(xmp_property) or (xmp_property == SUBJECT and keywords):
            packet.add_keywords(xmp_property, keywords)
    return packet


def _is_own_sidecar(sidecar: Path) -> bool:
    """Whether `sidecar` has exactly the bytes that Foveate writes for its keywords."""
    with suppress(FoveateError, OSError, UnicodeDecodeError):
        packet = XmpPacket(sidecar, (content := sidecar.read_bytes()).decode())
        keyword_lists = map(packet.get_keywords, (SUBJECT, HIERARCHICAL_SUBJECT))
        return _create_packet(sidecar, *keyword_lists).to_bytes() == content
    return False


def _read_embedded_keywords(image_path: Path) -> tuple[list[str], list[str]]:
    """Return the flat and the hierarchical keywords in the image's own XMP, if it is readable."""
    with suppress(FoveateError, UnicodeDecodeError):
        packet = XmpPacket(image_path, read_xmp(image_path).decode())
        keywords = packet.get_keywords()
        return keywords, packet.get_keywords(HIERARCHICAL_SUBJECT) or [*keywords]
    return [], []
