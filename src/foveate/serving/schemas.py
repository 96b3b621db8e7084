"""The response bodies in the OpenAPI document, and the page that displays that document."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any, Literal, Self

import jinja2
from pydantic import BaseModel

from foveate.engine.model import Model


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class ModelDescription(BaseModel):
    classes: list[str]
    thresholds: dict[str, float]

    @classmethod
    def from_model(cls, model: Model, **fields: Any) -> Self:
        return cls(classes=list(model.classes), thresholds=dict(model.thresholds), **fields)


class Enrollment(ModelDescription):
    message: str


class Prediction(BaseModel, extra="allow"):
    """The other keys depend on the model's task."""

    image: str
    width: int
    height: int


class Error(BaseModel):
    error: str


UPLOAD_ERRORS: dict[int | str, dict[str, Any]] = {
    400: {"model": Error, "description": "An image or a value cannot be used."},
    408: {"model": Error, "description": "The upload stalled."},
    413: {"model": Error, "description": "The request has too many bytes or pixels."},
    503: {"model": Error, "description": "The queue is full."},
}


def render_docs(document: Mapping[str, Any]) -> str:
    """Return an OpenAPI `document` as a page that has no script and loads nothing."""
    template = files(__package__).joinpath("docs.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True).render(document)
