"""The served model, shared by the HTTP API and the browser app."""

import io
import threading
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from foveate.data.image import ImageLoader
from foveate.data.names import normalize_class_name
from foveate.engine.model import Model
from foveate.engine.model_io import check_output_directory
from foveate.errors import FoveateError
from foveate.serving.limits import RequestLimits
from foveate.tasks.protocol import SupportsCandidates, SupportsEnrollment
from foveate.visualization.image_result import ImageResult

_DEFAULT_LIMITS = RequestLimits()


class AppState:
    """Holds the served `model`. Enrollment replaces it, and saves to `output_directory` if set."""

    def __init__(
        self,
        model: Model,
        output_directory: Path | None = None,
        overwrite: bool = False,
        limits: RequestLimits = _DEFAULT_LIMITS,
        allows_enrollment: bool = True,
    ) -> None:
        if isinstance(model, SupportsCandidates):
            remedy = "To see its predictions, run eval with --report"
            raise FoveateError("this model", "takes a detector's boxes, not images", remedy)
        self.model, self.output_directory = model, output_directory
        self.limits, self.allows_enrollment = limits, allows_enrollment
        self._enrollment_lock = threading.Lock()
        self._overwrite = overwrite
        if output_directory:
            self.require_enrollment()
            check_output_directory(output_directory, overwrite)

    def require_enrollment(self) -> SupportsEnrollment:
        if not self.allows_enrollment:
            raise FoveateError("--out", "only saves enrollments", "Add --allow-enroll")
        if self.model.requires_boxes or not isinstance(self.model, SupportsEnrollment):
            cause = f"a {self.model.task} model cannot enroll classes from images without boxes"
            raise FoveateError("enrollment", cause, "Run `foveate enroll` on labeled data")
        return self.model

    def predict(self, path: str, threshold: float | None) -> ImageResult:
        """Return the prediction for `path`, cached because the app requests it for each overlay."""
        with Path(path).open("rb") as file:
            self.limits.check_image(file)
        return _get_cached_prediction(self.model, path, threshold)

    def enroll_class(self, class_name: str, images: Iterable[bytes]) -> str:
        """Add a class from the contents of image files, and return a status message."""
        with self._enrollment_lock:  # It also keeps concurrent uploads out of memory.
            class_name, images = normalize_class_name(class_name), list(images)
            if not class_name or not images:
                cause = "needs a class name and at least one image"
                raise FoveateError("enrollment", cause, "Pass both")
            for number, image in enumerate(images, 1):
                self._validate_image(image, number)
            model = self.require_enrollment().enroll([(x, [class_name]) for x in images])
            if self.output_directory:
                model.save(self.output_directory, overwrite=self._overwrite)
                self._overwrite = True  # Later enrollments replace this saved model.
            self.model = model
        message = f"Enrolled {class_name}. The model has {len(model.classes)} classes."
        if self.output_directory:
            return f"{message} Saved in {self.output_directory}."
        return f"{message} Start with --out to save it."

    def _validate_image(self, image: bytes, number: int) -> None:
        try:
            self.limits.check_image(io.BytesIO(image))
            ImageLoader().load(image, min_size=1)
        except FoveateError as error:
            cause = f"image {number}: {error.cause}"
            raise type(error)("enrollment", cause, error.remedy) from error


@lru_cache(8)
def _get_cached_prediction(model: Model, path: str, threshold: float | None) -> ImageResult:
    return model.predict(path, threshold=threshold)
