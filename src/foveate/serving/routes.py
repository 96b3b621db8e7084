"""The HTTP API, which `serve` runs alone and `app` runs beside its interface."""

import asyncio
from http import HTTPStatus
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Form, Request, Response, Security, UploadFile
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from foveate.engine.predictor import PredictionFailure
from foveate.errors import FoveateError
from foveate.metrics.thresholds import resolve_threshold
from foveate.serving import schemas
from foveate.serving.batching import PredictionRequest, RequestBatcher
from foveate.serving.limits import RequestTooLargeError
from foveate.serving.middleware import AccessMiddleware, LimitMiddleware, create_error_response
from foveate.serving.state import AppState

_HEALTH_PATH, _DOCS_PATH, _OPENAPI_PATH = "/health", "/docs", "/openapi.json"


def create_api(state: AppState, token: str | None = None) -> FastAPI:
    api = FastAPI(
        title="Foveate",
        version=version("foveate"),
        openapi_url=_OPENAPI_PATH,
        docs_url=None,  # FastAPI's own pages load their scripts from a CDN.
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        form_limits={"max_fields": 16, "max_part_size": 2**16},  # Unlike files, fields use memory.
        exception_handlers={FoveateError: _handle_error, HTTPException: _handle_http_error},
    )
    api.add_middleware(LimitMiddleware, state.limits)
    api.add_middleware(AccessMiddleware, token, {_HEALTH_PATH, _DOCS_PATH, _OPENAPI_PATH})
    # The middleware checks the token before the upload. This only declares it in OpenAPI.
    security = [Security(HTTPBearer(auto_error=False))] if token else []
    api.include_router(_create_model_router(state), prefix="/api", dependencies=security)

    @api.get(_HEALTH_PATH)
    async def get_health() -> schemas.Health:
        """Succeeds once the model is loaded, even while the queue is full."""
        return schemas.Health()

    @api.get(_DOCS_PATH, include_in_schema=False)
    def get_docs() -> HTMLResponse:
        return HTMLResponse(schemas.render_docs(api.openapi()))

    return api


def _create_model_router(state: AppState) -> APIRouter:
    router, batcher = APIRouter(), RequestBatcher(lambda: state.model, state.limits)

    @router.get("/model")
    async def describe_model() -> schemas.ModelDescription:
        """The model's classes, and the threshold of each."""
        return schemas.ModelDescription.from_model(state.model)

    # The parameter names `picture` and `pictures` are the public form fields.
    @router.post("/predict", response_model=schemas.Prediction, responses=schemas.UPLOAD_ERRORS)
    async def predict_image(
        picture: UploadFile, threshold: Annotated[float | None, Form()] = None
    ) -> Response:
        """What `foveate predict --json` prints. `threshold` replaces that of every class."""
        resolve_threshold(0, threshold)
        pixel_count = await asyncio.to_thread(state.limits.check_image, picture.file)
        request = PredictionRequest(picture.file, picture.size or 0, pixel_count, threshold)
        result = await asyncio.wrap_future(batcher.submit_request(request))
        if isinstance(result, PredictionFailure):
            _, _, cause_and_remedy = result.error.partition(": ")
            return create_error_response(HTTPStatus.BAD_REQUEST, cause_and_remedy)
        return JSONResponse(result.to_json() | {"image": picture.filename})

    def enroll_class(
        name: Annotated[str, Form()], pictures: list[UploadFile]
    ) -> schemas.Enrollment:
        """Adds the class `name` from a few images."""
        message = state.enroll_class(name, (picture.file.read() for picture in pictures))
        return schemas.Enrollment.from_model(state.model, message=message)

    async def reject_enrollment() -> Response:
        message = "enrollment is disabled. Start the server with --allow-enroll."
        return create_error_response(HTTPStatus.FORBIDDEN, message)

    if state.allows_enrollment:
        router.post("/enroll", responses=schemas.UPLOAD_ERRORS)(enroll_class)
    else:
        router.post("/enroll", include_in_schema=False)(reject_enrollment)
    return router


async def _handle_error(_: Request, error: Any) -> Response:
    is_too_large = isinstance(error, RequestTooLargeError)
    status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE if is_too_large else HTTPStatus.BAD_REQUEST
    return create_error_response(status, f"{error.cause}. {error.remedy}.")


async def _handle_http_error(_: Request, error: Any) -> Response:
    return create_error_response(error.status_code, error.detail, error.headers)
