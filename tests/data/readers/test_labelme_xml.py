"""LabelMe XML."""

from label_files import get_boxes

from foveate.data.read import read_dataset


def test_deleted_objects_are_skipped(write_files):
    points = "<polygon><pt><x>1</x><y>7</y></pt><pt><x>5</x><y>2</y></pt></polygon>"
    body = "".join(f"<object><name>a</name><deleted>{n}</deleted>{points}</object>" for n in "01")
    dataset = read_dataset(write_files("a.jpg", {"a.xml": f"<annotation>{body}</annotation>"}))
    assert get_boxes(dataset)["a"] == [("a", 1, 2, 5, 7)]
