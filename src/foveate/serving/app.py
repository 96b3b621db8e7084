"""The Gradio interface of `foveate app`."""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from foveate.errors import FoveateError
from foveate.serving.access import LOOPBACK_ADDRESS
from foveate.serving.routes import create_api
from foveate.serving.server import run_server
from foveate.serving.state import AppState
from foveate.tasks.protocol import SupportsEnrollment
from foveate.visualization.image_result import ImageResult
from foveate.visualization.overlay import Overlay

_MAIN_VIEW_NAME = "full prediction"
_ANNOTATED_IMAGE_SIZE = 900
_TOP_CLASS_COUNT = 8
_HIDE_FROM_API: dict[str, Any] = {"api_visibility": "private"}


def run_app(state: AppState, model_name: str, port: int) -> None:
    """Serve until interrupted. Uploads go to a private directory, which is deleted on exit."""
    with tempfile.TemporaryDirectory() as upload_directory:
        # gradio would serve its shared temporary directory, and any in GRADIO_ALLOWED_PATHS.
        os.environ.update(GRADIO_TEMP_DIR=upload_directory, GRADIO_ALLOWED_PATHS="")
        application = gr.mount_gradio_app(
            create_api(state),
            _build_interface(state, model_name),
            "/",
            server_name=LOOPBACK_ADDRESS,
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
            footer_links=[],
            max_file_size=state.limits.max_byte_count,
            ssr_mode=False,
            enable_monitoring=False,
            mcp_server=False,
            run_history=False,
        )
        # An open page holds a request that never ends.
        run_server(application, LOOPBACK_ADDRESS, port, page="/", shutdown_timeout=1)


def _build_interface(state: AppState, model_name: str) -> gr.Blocks:
    """Build the interface. File and class names are only displayed as plain text, not as HTML."""
    with gr.Blocks(title="Foveate", analytics_enabled=False) as app:
        gr.Textbox(model_name, show_label=False, container=False, interactive=False)
        with gr.Row():
            with gr.Column(scale=2):
                input_image = gr.Image(
                    label="Image",
                    type="filepath",
                    image_mode=None,
                    sources=["upload"],
                    buttons=[],
                    height=300,
                )
                # Foveate's loader decodes the file, because its errors name the cause.
                input_image.preprocess = lambda upload: upload and upload.path
                fitted_checkbox = gr.Checkbox(True, label="Use the fitted thresholds")
                threshold_slider = gr.Slider(0, 1, 0.5, step=0.01, label="Threshold")
                prediction_textbox = gr.Textbox(label="Prediction", interactive=False, lines=3)
            with gr.Column(scale=3):
                annotated_image = gr.Image(
                    label="Annotated image", interactive=False, height=480, buttons=["download"]
                )
                with gr.Row(equal_height=True):
                    back_button = gr.Button("Back", scale=0)
                    view_dropdown = gr.Dropdown(
                        [_MAIN_VIEW_NAME], label="Show", allow_custom_value=True
                    )
                    next_button = gr.Button("Next", scale=0)
        view_options: dict[str, Any] = _HIDE_FROM_API | {
            "inputs": [input_image, fitted_checkbox, threshold_slider, view_dropdown],
            "outputs": [annotated_image, prediction_textbox, view_dropdown],
        }
        render_current_view = partial(_render_view, state, 0)

        def select_object(
            image_path: str,
            use_fitted_thresholds: bool,
            threshold: float,
            _: str,
            click: gr.SelectData,
        ) -> Any:
            custom_threshold = None if use_fitted_thresholds else threshold
            result, overlays_by_view = _predict_views(state, image_path, custom_threshold)
            source_size = max(result.width, result.height)
            x, y = (pixel * source_size / _ANNOTATED_IMAGE_SIZE for pixel in click.index)
            view_name = _find_view_at_point(overlays_by_view, x, y)
            return render_current_view(image_path, use_fitted_thresholds, threshold, view_name)

        image_changed = input_image.change(
            lambda: _MAIN_VIEW_NAME, None, view_dropdown, **_HIDE_FROM_API
        )
        image_changed.then(render_current_view, **view_options)
        gr.on([view_dropdown.input, fitted_checkbox.input], render_current_view, **view_options)
        threshold_changed = threshold_slider.change(
            lambda: False, None, fitted_checkbox, **_HIDE_FROM_API
        )
        threshold_changed.then(render_current_view, trigger_mode="always_last", **view_options)
        back_button.click(partial(_render_view, state, -1), **view_options)
        next_button.click(partial(_render_view, state, 1), **view_options)
        annotated_image.select(select_object, **view_options)
        if isinstance(state.model, SupportsEnrollment) and not state.model.requires_boxes:
            _build_enrollment_form(state).then(render_current_view, **view_options)
    return app


def _render_view(
    state: AppState,
    offset: int,
    image_path: str | None,
    use_fitted_thresholds: bool,
    threshold: float,
    view_name: str,
) -> tuple[Image.Image | None, str, Any]:
    """Return the annotated image, text and dropdown of the view at `offset` from `view_name`."""
    if not image_path:
        return None, "", gr.Dropdown([_MAIN_VIEW_NAME], value=_MAIN_VIEW_NAME)
    custom_threshold = None if use_fitted_thresholds else threshold
    try:
        result, overlays_by_view = _predict_views(state, image_path, custom_threshold)
    except FoveateError as error:
        return None, f"The image: {error.cause}. {error.remedy}.", gr.skip()
    view_names = list(overlays_by_view)
    view_index = view_names.index(view_name) if view_name in view_names else 0
    view_name = view_names[(view_index + offset) % len(view_names)]
    annotated_image = overlays_by_view[view_name].render_image(
        result.load_image(), _ANNOTATED_IMAGE_SIZE
    )
    return annotated_image, _format_prediction(result), gr.Dropdown(view_names, value=view_name)


def _build_enrollment_form(state: AppState) -> Any:
    """Return the click event of the form's button."""

    def enroll_class(class_name: str, file_paths: list[str] | None) -> tuple[str, Any, Any]:
        """Return the status, name and files. Files that stayed would join the next class."""
        images = (Path(path).read_bytes() for path in file_paths or ())
        try:
            return state.enroll_class(class_name, images), "", None
        except FoveateError as error:
            return str(error), gr.skip(), gr.skip()

    with gr.Row():
        file_input = gr.File(label="A few images of a new class", file_count="multiple", height=200)
        with gr.Column():
            name_textbox = gr.Textbox(label="Class name")
            enroll_button = gr.Button("Enroll")
            status_textbox = gr.Textbox(label="Status", interactive=False)
    fields = [name_textbox, file_input]
    return enroll_button.click(enroll_class, fields, [status_textbox, *fields], **_HIDE_FROM_API)


def _predict_views(
    state: AppState, image_path: str, threshold: float | None
) -> tuple[ImageResult, dict[str, Overlay]]:
    result = state.predict(image_path, threshold)
    return result, {_MAIN_VIEW_NAME: result.create_overlay(), **result.create_detail_overlays()}


def _format_prediction(result: ImageResult) -> str:
    lines = [f"{score:.3f}  {name}" for name, score in result.rank_classes()[:_TOP_CLASS_COUNT]]
    return "\n".join([result.summary(), "", *lines]).strip()


def _find_view_at_point(overlays_by_view: dict[str, Overlay], x: float, y: float) -> str:
    """Return the name of the detail view whose first box is the smallest that contains (x, y)."""
    areas_by_view = {
        view_name: (x2 - x1) * (y2 - y1)
        for view_name, overlay in overlays_by_view.items()
        for x1, y1, x2, y2 in (box_overlay.box for box_overlay in overlay.boxes[:1])
        if view_name != _MAIN_VIEW_NAME and x1 <= x <= x2 and y1 <= y <= y2
    }
    return min(areas_by_view, key=areas_by_view.__getitem__, default=_MAIN_VIEW_NAME)
