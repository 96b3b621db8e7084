import pytest

from foveate.data.class_list import parse_class_list
from foveate.errors import FoveateError

EXPECTED = {"cat": "", "café sign": "a sign: neon"}


@pytest.mark.parametrize(
    "classes",
    [
        "cat,café sign: a sign: neon",
        " cat , café  sign:a sign: neon,",
        ["cat", "café sign: a sign: neon"],
        EXPECTED,
    ],
)
def test_every_form_gives_the_same_classes(classes):
    assert parse_class_list(classes) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_has_one_class_per_line(encoding, tmp_path):
    path = tmp_path / "classes"
    path.write_bytes('# Pets\r\ncat;\r\n\r\n"dog: small, furry" \r\n'.encode(encoding))
    assert parse_class_list(str(path)) == {"cat": "", "dog": "small, furry"}


@pytest.mark.parametrize(
    ("classes", "cause"),
    [
        (" , ", "no class"),
        ("cat,Cat", "'Cat'"),
        ("cat;dog", "'cat;dog'"),
        (["cat, dog"], "'cat, dog'"),
        (": a dog", "'a dog'"),
        ("missing.txt", "missing.txt"),
    ],
)
def test_ambiguous_list_is_rejected(classes, cause):
    with pytest.raises(FoveateError, match=cause):
        parse_class_list(classes)
