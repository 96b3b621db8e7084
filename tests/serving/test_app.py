import random
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from classify_data import CLASS_NAMES, draw_class_image
from detect_data import draw_objects
from playwright.sync_api import expect
from server_process import run_server_process
from tag_data import write_new_tags

import foveate
from foveate.data.image import ImageLoader
from foveate.errors import UnreadableImageError
from foveate.serving.state import AppState

CLASS_NAME = '<b>&" 高'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("enrolled") / "model"


@pytest.fixture(scope="module")
def server_url(classifier_directory, output_directory):
    with run_server_process("app", classifier_directory, "--out", output_directory) as (_, url):
        yield url


@pytest.fixture
def isolated_server_url(classifier_directory, tmp_path):
    """A server in which no other test has enrolled a class."""
    with run_server_process("app", classifier_directory, "--out", tmp_path / "model") as (_, url):
        yield url


@pytest.fixture
def corrupt_image_cause(tmp_path):
    """The cause that the image loader reports for a file that is not an image."""
    (path := tmp_path / "corrupt").write_bytes(b"corrupt")
    with pytest.raises(UnreadableImageError) as raised:
        ImageLoader().load(path)
    return raised.value.cause


def write_images(kind, directory, count):
    paths, generator = [directory / f"{number}.png" for number in range(count)], random.Random(5)
    for path in paths:
        draw_class_image(kind, generator).save(path)
    return paths


def post_form(url, **options):
    return httpx.post(url, trust_env=False, timeout=60, **options)


def test_api_prediction_matches_model_predict(
    server_url, classifier, tmp_path, corrupt_image_cause
):
    [path] = write_images(CLASS_NAMES[0], tmp_path, 1)
    prediction = post_form(
        f"{server_url}api/predict", files={"picture": ("a.png", path.read_bytes())}
    ).json()
    assert prediction["image"] == "a.png"
    assert prediction["scores"][CLASS_NAMES[0]] == pytest.approx(
        classifier.predict(path).scores[CLASS_NAMES[0]], abs=0.01
    )
    error_response = post_form(f"{server_url}api/predict", files={"picture": b"corrupt"})
    assert (
        error_response.status_code == 400 and corrupt_image_cause in error_response.json()["error"]
    )


def test_concurrent_enrollments_are_all_saved(server_url, output_directory, tmp_path):
    def enroll_class(number):
        (directory := tmp_path / str(number)).mkdir()
        files = [
            ("pictures", path.read_bytes())
            for path in write_images(CLASS_NAMES[number], directory, 2)
        ]
        return post_form(
            f"{server_url}api/enroll", data={"name": f"new {number}"}, files=files
        ).status_code

    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(enroll_class, (6, 7, 8))] == [200] * 3
    assert {"new 6", "new 7", "new 8"} <= {*foveate.load(output_directory).classes}


def test_server_rejects_other_files_and_foreign_origins(server_url, classifier_directory):
    with httpx.Client(base_url=server_url, trust_env=False, timeout=60) as client:
        assert client.get(f"gradio_api/file={classifier_directory}/model.json").status_code == 403
        assert client.get("config").json()["analytics_enabled"] is False
        for headers in ({"Origin": "http://other.test"}, {"Host": "other.test"}):
            assert client.get("api/model", headers=headers).status_code == 403


def test_app_has_the_limits_and_the_health_route_of_serve(server_url):
    oversized_image = b"P5 20000 20000 255 "
    response = post_form(f"{server_url}api/predict", files={"picture": oversized_image})
    assert response.status_code == 413
    assert httpx.get(f"{server_url}health", trust_env=False).json() == {"status": "ok"}


def test_browser_enrolls_a_class(page, isolated_server_url, tmp_path):
    server_url, output_directory = isolated_server_url, tmp_path / "model"
    *support_paths, query_path = write_images(CLASS_NAMES[-1], tmp_path, 5)
    page.goto(server_url)
    page.locator("input[type=file]").first.set_input_files(query_path)
    expect(page.get_by_label("Prediction")).to_have_value(re.compile("unknown"))
    page.locator("input[type=file]").last.set_input_files(support_paths)
    page.get_by_label("Class name").fill(CLASS_NAME)
    expect(page.locator(".file-preview tr")).to_have_count(4)
    page.get_by_role("button", name="Enroll").click()
    expect(page.get_by_label("Prediction")).to_have_value(
        re.compile(f"^(.unknown., nearest to )?{CLASS_NAME}")
    )
    page.get_by_role("button", name="Next").click()
    expect(page.get_by_label("Show", exact=True)).to_have_value("step 1")
    assert CLASS_NAME in foveate.load(output_directory).classes and page.locator("b").count() == 0
    assert all(url.startswith((server_url, "data:", "blob:")) for url in page.response_urls)


def test_browser_enrolls_each_class_from_its_own_images(page, isolated_server_url, tmp_path):
    page.goto(isolated_server_url)
    status, file_rows = page.get_by_label("Status"), page.locator(".file-preview tr")
    for name, count in ((CLASS_NAMES[-1], 3), (CLASS_NAMES[-2], 2)):
        (directory := tmp_path / name).mkdir()
        page.locator("input[multiple]").set_input_files(write_images(name, directory, count))
        expect(file_rows).to_have_count(count)
        page.get_by_role("button", name="Enroll").click()
        expect(status).to_have_value(re.compile("needs a class name"))
        expect(file_rows).to_have_count(count)
        page.get_by_label("Class name").fill(name)
        page.get_by_role("button", name="Enroll").click()
        expect(status).to_have_value(re.compile(f"Enrolled {name}"))
        expect(file_rows).to_have_count(0)
        expect(page.get_by_label("Class name")).to_have_value("")
    example_ids = foveate.load(tmp_path / "model").enrollment.example_ids
    assert [len(example_ids[name]) for name in CLASS_NAMES[-2:]] == [2, 3]


def test_app_enrolls_and_saves_a_tag(tagger, tmp_path):
    paths = sorted(write_new_tags(tmp_path / "new", ["triangle"], 3).rglob("*.png"))
    state = AppState(tagger, tmp_path / "model")
    state.enroll_class("triangle", (path.read_bytes() for path in paths))
    assert foveate.load(tmp_path / "model").classes == (*tagger.classes, "triangle")
    assert "triangle" in [label.name for label in state.predict(str(paths[0]), None).labels]


def test_browser_shows_the_error_for_a_corrupt_image(
    page, server_url, tmp_path, corrupt_image_cause
):
    (tmp_path / "corrupt.jpg").write_text("corrupt")
    page.goto(server_url)
    page.locator("input[type=file]").first.set_input_files(tmp_path / "corrupt.jpg")
    expect(page.get_by_label("Prediction")).to_have_value(
        re.compile(re.escape(corrupt_image_cause))
    )


def test_browser_changes_the_threshold_and_selects_a_detection(page, detector_directory, tmp_path):
    objects = [("square", [60, 40, 40, 40]), ("disc", [112, 72, 36, 36])]
    draw_objects(objects).save(image_path := tmp_path / "two.png")
    with run_server_process("app", detector_directory) as (_, url):
        page.goto(url)
        page.locator("input[type=file]").set_input_files(image_path)
        expect(page.get_by_label("Prediction")).to_have_value(re.compile("square"))
        page.get_by_label("number input for Threshold").fill("1")
        expect(page.get_by_label("Prediction")).to_have_value("(nothing)")
        page.get_by_label("Use the fitted thresholds").check()
        expect(page.get_by_label("Prediction")).to_have_value(re.compile("square"))
        page.locator(".image-frame img").last.click()
        expect(page.get_by_label("Show", exact=True)).to_have_value(re.compile(r"\d. square"))
