"""Tables of metrics. Tasks and checks return them; the CLI and the HTML report display them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Self

Metrics = dict[str, float]

PER_CLASS_TITLE = "By class"


@dataclass(frozen=True)
class Table:
    """A section of a report. Floats are fractions in 0..1, and None is a metric not measured."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | int | float | None]]

    @classmethod
    def from_record(cls, title: str, record: Mapping[str, Any]) -> Self:
        return cls(title, format_headings(record), [list(record.values())])

    @classmethod
    def from_records(
        cls, title: str, heading: str, records: Mapping[str, Mapping[str, Any]], keys: Iterable[str]
    ) -> Self:
        """Build one row per record: its name in the column `heading`, then its `keys` values."""
        columns = list(keys)
        rows = [[name, *map(record.get, columns)] for name, record in records.items()]
        return cls(title, format_headings([heading, *columns]), rows)

    def to_html(self) -> str:
        header_html = "".join(f"<th>{escape(column)}</th>" for column in self.columns)
        rows = ("".join(f"<td>{escape(format_cell(v))}</td>" for v in row) for row in self.rows)
        body_html = "".join(f"<tr>{row}</tr>" for row in rows)
        caption = f"<caption>{escape(self.title)}</caption>"
        thead = f"<thead><tr>{header_html}</tr></thead>"
        return f"<table>{caption}{thead}<tbody>{body_html}</tbody></table>"


class TabularResult(ABC):
    """A result that can be serialized as JSON and displayed as tables."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    @abstractmethod
    def tables(self) -> list[Table]: ...

    def _repr_html_(self) -> str:
        return "".join(table.to_html() for table in self.tables())


class Evaluation(TabularResult):
    @abstractmethod
    def headline(self) -> Mapping[str, float]:
        """Return the main metrics, as fractions."""


@dataclass(frozen=True)
class ExtendedEvaluation(Evaluation):
    """An evaluation with additional metrics. Other attributes are delegated to `overall`."""

    overall: Evaluation

    def __getattr__(self, name: str) -> Any:
        # Unpickling looks attributes up before `overall` is set.
        return getattr(object.__getattribute__(self, "overall"), name)

    def __dir__(self) -> Iterable[str]:
        return {*super().__dir__(), *dir(self.overall)}

    def headline(self) -> Mapping[str, float]:
        return self.overall.headline()


def format_headings(names: Iterable[str]) -> list[str]:
    return [name.replace("_", " ") for name in names]


def format_cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{100 * value:.1f}"
    return "-" if value is None else str(value)
