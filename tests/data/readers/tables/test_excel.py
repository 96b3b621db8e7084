import pytest
from label_files import assert_rejected
from openpyxl import Workbook

from foveate.data.read import read_dataset
from foveate.errors import FoveateError

ROWS = [["image", "tags"], [1, "cat"]]


@pytest.fixture
def read_workbook(write_files):
    def read_sheets(sheets, modify_workbook=lambda workbook: None):
        workbook = Workbook()
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
        modify_workbook(workbook)
        directory = write_files("1.jpg 2.jpg 3.jpg")
        workbook.save(directory / "labels.xlsx")
        return {s.path.stem: {*s.tags, *s.splits} for s in read_dataset(directory).samples}

    return read_sheets


def test_numbers_booleans_and_title_rows_are_parsed(read_workbook):
    rows = [[], ["Survey"], [None, "image", "cat", 7], [None, 1, True, 0], [], [None, 2, "no", 1]]
    sheets = {"about": [["by", "on"], ["me", "Monday"]], "labels": rows}
    assert read_workbook(sheets) == {"1": {"cat"}, "2": {"7"}}


def test_vertically_merged_cell_labels_each_row(read_workbook):
    labels = read_workbook(
        {"a": [*ROWS, [2], [3]]}, lambda workbook: workbook["a"].merge_cells("B2:B3")
    )
    assert labels == {"1": {"cat"}, "2": {"cat"}, "3": set()}


def test_several_visible_sheets_must_be_splits(read_workbook):
    other_rows = [ROWS[0], [2, "dog"]]
    assert read_workbook({"Train": ROWS, "Test": other_rows}) == {
        "1": {"cat", "train"},
        "2": {"dog", "test"},
    }
    with pytest.raises(FoveateError, match=r"labels.xlsx: .*old, new"):
        read_workbook({"old": other_rows, "new": ROWS})

    def hide_old_sheet(workbook):
        workbook["old"].sheet_state = "hidden"

    labels = read_workbook({"old": other_rows, "new": ROWS}, hide_old_sheet)
    assert labels == {"1": {"cat"}}


def test_error_names_sheet_and_row(read_workbook):
    rows = [[], ["image", "cat", "dog"], [1, 1, 0], [2, 0, 1], [3, 1, 1], [3, "#REF!", 1]]
    with pytest.raises(FoveateError, match=r"sheet 'a', row 6: .*#REF!"):
        read_workbook({"a": rows})


def test_invalid_workbook_is_rejected(write_files):
    assert_rejected(write_files("a.jpg", {"t.xlsx": "image,tags\na,cat\n"}), "t.xlsx", "Excel")
