"""CVAT for images: shapes, subsets and unannotated frames."""

import pytest
from label_files import THREE_IMAGES, assert_rejected, get_boxes, get_tags, has_diagnostic

from foveate.data.read import read_dataset


def make_cvat(*images):
    return f"<annotations>{''.join(images)}</annotations>"


def make_image(name, body, subset="default"):
    return f'<image name="{name}" subset="{subset}" width="40" height="20">{body}</image>'


def test_shapes_give_enclosing_boxes(write_files):
    shapes = (
        '<box label="a" xtl="10" ytl="8" xbr="20" ybr="12" rotation="90"/>'
        '<ellipse label="b" cx="10" cy="10" rx="4" ry="2" rotation="90"/>'
        '<mask label="c" left="1" top="2" width="3" height="4" rle="0, 12"/>'
        '<polygon label="d" points="1,5;9,2;4,7"/><points label="e" points="1,1"/>'
        '<tag label="night"/>'
    )
    dataset = read_dataset(
        write_files("a.jpg", {"annotations.xml": make_cvat(make_image("a.jpg", shapes))})
    )
    (sample,) = dataset.samples
    expected = [("a", 13, 5, 17, 15), ("b", 8, 6, 12, 14), ("c", 1, 2, 4, 6), ("d", 1, 2, 9, 7)]
    assert get_boxes(dataset) == {"a": expected}
    assert (sample.tags, sample.splits) == ({*"abcd", "night"}, set())
    assert has_diagnostic(dataset, "(1): points in a.jpg")


def test_subset_is_not_paired_with_an_image_of_another_subset(write_files):
    xml = make_cvat(
        *(make_image("1.jpg", f'<tag label="{name}"/>', name) for name in ("Train", "Test"))
    )
    root = write_files("images/Train/1.jpg images/Test/2.jpg", {"annotations.xml": xml})
    (sample,) = read_dataset(root).samples
    assert (sample.tags, sample.splits, sample.boxes) == ({"Train"}, {"train"}, None)


@pytest.mark.parametrize(
    ("jobs", "expected"),
    [
        ("xx---", "01"),
        ("xx-", "012"),
        ("x--x--", "012345"),
        ("x--b", "0123"),
        ("x-- x-x ---", "0345"),
    ],
)
def test_unannotated_trailing_frames_are_not_negatives(write_files, jobs, expected):
    """`x` is an annotated frame, `-` an empty one and `b` one that is tagged as background."""
    bodies = {"x": '<tag label="cat"/>', "b": '<tag label="_background_"/>', "-": ""}
    frames = jobs.replace(" ", "")
    starts = [len("".join(jobs.split()[:index])) for index in range(len(jobs.split()))]
    segments = "".join(f"<segment><start>{start}</start></segment>" for start in starts)
    images = "".join(
        f'<image id="{index}" name="{index}.jpg">{bodies[frame]}</image>'
        for index, frame in enumerate(frames)
    )
    meta = f"<meta><task><segments>{segments}</segments></task></meta>"
    files = {"annotations.xml": f"<annotations>{meta}{images}</annotations>"}
    dataset = read_dataset(write_files([f"{index}.jpg" for index in range(len(frames))], files))
    assert ("".join(get_tags(dataset)), dataset.classes) == (expected, ("cat",))


def test_checkbox_attributes_flag_boxes(write_files):
    attributes = (
        '<attribute name="difficult">true</attribute><attribute name="iscrowd">false</attribute>'
    )
    box = f'<box label="cat" xtl="1" ytl="2" xbr="3" ybr="4">{attributes}</box>'
    files = {"annotations.xml": f'<annotations><image name="a.jpg">{box}</image></annotations>'}
    (box,) = read_dataset(write_files(THREE_IMAGES, files)).samples[0].boxes
    assert (box.difficult, box.crowd) == (True, False)


@pytest.mark.parametrize(
    ("files", "subject", "value"),
    [
        ({"l.xml": make_cvat("<track/>")}, "l.xml", "<track>"),
        (
            {"l.xml": make_cvat(make_image("a.jpg", '<box label="a"/>'))},
            "l.xml, image a.jpg",
            "xtl",
        ),
    ],
)
def test_invalid_file_error_names_the_location_and_value(write_files, files, subject, value):
    assert_rejected(write_files("a.jpg b.jpg", files), subject, value)
