import pytest

from foveate.data.labels.options import ReadOptions
from foveate.data.read import read_dataset
from foveate.errors import FoveateError


@pytest.fixture
def read_table(write_files):
    """Return a function that writes t.csv and 40x20 images, and reads them as a data set."""

    def read(content, images="pics/a.jpg pics/b.jpg pics/c.jpg", **options):
        return read_dataset(
            write_files(images, {"t.csv": content}) / "t.csv", ReadOptions(**options)
        )

    return read


@pytest.fixture
def assert_table_rejected(read_table):
    """Return a function that asserts an error at `line` of t.csv that contains all `values`."""

    def assert_rejected(content, line, values, **options):
        with pytest.raises(FoveateError) as error:
            read_table(content, **options)
        assert str(error.value.subject).endswith(f"t.csv:{line}" if line else "t.csv")
        message = f"{error.value.cause} {error.value.remedy}"
        assert [value for value in values if value not in message] == []

    return assert_rejected
