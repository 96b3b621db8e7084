import asyncio
import io
import re

import httpx
import numpy as np
import pytest
import tifffile
from PIL import Image
from tiny_runs import IMAGE_TASKS, draw_random_image

import foveate
from foveate.serving import middleware
from foveate.serving.limits import RequestLimits
from foveate.serving.routes import create_api
from foveate.serving.state import AppState

pytestmark = pytest.mark.anyio

MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=x"}
PART_HEADER = b'--x\r\nContent-Disposition: form-data; name="picture"; filename="a"\r\n\r\n'
SMALL_LIMITS = RequestLimits(max_megabytes=0.1, max_megapixels=0.01, max_queue=1)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def model(get_tiny_run):
    return get_tiny_run("tag").model


def create_client(model, token=None, **options):
    transport = httpx.ASGITransport(create_api(AppState(model, **options), token))
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000")


def encode_image(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


IMAGE = encode_image(draw_random_image(0))


async def post_image(client, contents=IMAGE, **fields):
    return await client.post("/api/predict", files={"picture": ("a.png", contents)}, data=fields)


def split_numbers(record):
    """Return the text of a JSON record without its decimals, and those decimals."""
    pattern = r"-?\d+\.\d+(?:e-\d+)?"
    return re.sub(pattern, "", repr(record)), list(map(float, re.findall(pattern, repr(record))))


@pytest.mark.parametrize("task", IMAGE_TASKS)
async def test_concurrent_responses_equal_predict(task, get_tiny_run):
    model = get_tiny_run(task).model
    images = [encode_image(draw_random_image(seed, (96, 60 + seed)), "JPEG") for seed in range(4)]
    cases = list(zip(images, [{}, {"threshold": 1}] * 2, strict=True))
    client = create_client(model)
    responses = await asyncio.gather(*(post_image(client, x, **fields) for x, fields in cases))
    for (image, fields), response in zip(cases, responses, strict=True):
        record = model.predict(image, **fields).to_json() | {"image": "a.png"}
        expected_text, expected_numbers = split_numbers(httpx.Response(200, json=record).json())
        text, numbers = split_numbers(response.json())
        assert text == expected_text and numbers == pytest.approx(expected_numbers, abs=0.01)


async def test_unusable_requests_are_rejected_without_failing_others(model):
    client = create_client(model)
    responses = await asyncio.gather(
        post_image(client, IMAGE[: len(IMAGE) // 2]),
        post_image(client, b""),
        post_image(client, encode_image(draw_random_image(0), "ICO")),
        post_image(client, threshold="nan"),
        client.post("/api/predict"),
        post_image(client),
    )
    assert [response.status_code for response in responses] == [400, 400, 400, 400, 422, 200]
    assert all(response.json()["error"] for response in responses[:4])


@pytest.mark.parametrize(("declares_length", "expected_chunk_count"), [(True, 0), (False, 10)])
async def test_upload_stops_at_the_byte_limit(model, declares_length, expected_chunk_count):
    chunk_count = 0

    async def generate_body():
        nonlocal chunk_count
        yield PART_HEADER
        while chunk_count < 100:
            chunk_count += 1
            yield bytes(10_000)

    headers = MULTIPART_HEADERS | ({"Content-Length": "1000000"} if declares_length else {})
    client = create_client(model, limits=SMALL_LIMITS)
    response = await client.post("/api/predict", content=generate_body(), headers=headers)
    assert (response.status_code, chunk_count) == (413, expected_chunk_count)
    assert "0.1 MB" in response.json()["error"]
    assert (await post_image(client)).status_code == 200


async def test_pixel_limit_is_applied_to_the_header(model):
    tifffile.imwrite(tiff := io.BytesIO(), np.zeros((50, 50, 20), np.uint8), planarconfig="contig")
    truncated_png = encode_image(Image.new("RGB", (101, 100)))[:60]  # Decoding would give 400.
    client = create_client(model, limits=SMALL_LIMITS)
    for contents in (truncated_png, tiff.getvalue(), b"P5 90000 90000 255 "):
        assert (await post_image(client, contents)).status_code == 413
        response = await client.post(
            "/api/enroll", files={"pictures": contents}, data={"name": "a"}
        )
        assert response.status_code == 413


async def test_full_queue_rejects_requests_but_not_health_checks(model):
    has_started, can_finish = asyncio.Event(), asyncio.Event()

    async def generate_body():
        yield PART_HEADER
        has_started.set()
        await can_finish.wait()
        yield IMAGE + b"\r\n--x--\r\n"

    client = create_client(model, limits=SMALL_LIMITS)
    upload = client.post("/api/predict", content=generate_body(), headers=MULTIPART_HEADERS)
    first_response = asyncio.create_task(upload)
    await has_started.wait()
    response = await post_image(client)
    assert response.status_code == 503 and "Retry-After" in response.headers
    assert (await client.get("/health")).json() == {"status": "ok"}
    can_finish.set()
    assert (await first_response).status_code == (await post_image(client)).status_code == 200


async def test_stalled_upload_times_out(model, monkeypatch):
    async def generate_body():
        yield PART_HEADER
        await asyncio.Event().wait()

    monkeypatch.setattr(middleware, "_UPLOAD_IDLE_TIMEOUT_SECONDS", 0.01)
    client = create_client(model)
    response = await client.post("/api/predict", content=generate_body(), headers=MULTIPART_HEADERS)
    assert response.status_code == 408


@pytest.mark.parametrize(
    ("token", "headers", "expected_status"),
    [
        (None, {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        (None, {"Host": "[::1]:8000"}, 200),
        (None, {"Host": "127.0.0.1.other.test"}, 403),
        (None, {"Host": "[malformed"}, 403),
        (None, {"Origin": "http://127.0.0.1:9000"}, 403),
        (None, {"Origin": "null"}, 403),
        ("secret", {}, 401),
        ("secret", {"Authorization": "Bearer secre"}, 401),
        ("secret", {"Authorization": b"Bearer s\xe9cret"}, 401),
        ("secret", {"Authorization": "Bearer secret", "Host": "models.test"}, 200),
        ("secret", {"Authorization": "Bearer secret", "Origin": "http://other.test"}, 403),
    ],
)
async def test_access_depends_on_the_headers(model, token, headers, expected_status):
    response = await create_client(model, token).get("/api/model", headers=headers)
    assert response.status_code == expected_status


async def test_documentation_is_public_and_loads_nothing(model):
    client = create_client(model, "secret")
    paths = (await client.get("/openapi.json")).json()["paths"]
    assert set(paths) == {"/health", "/api/model", "/api/predict", "/api/enroll"}
    assert paths["/api/predict"]["post"]["security"]
    page = (await client.get("/docs")).text
    assert all(path in page for path in paths) and page.count('type="file"') == 2
    assert "//" not in page and "<script" not in page


async def test_enrollment_must_be_allowed(model, tmp_path):
    form = {"data": {"name": "new.png"}, "files": {"pictures": IMAGE}}
    client = create_client(model, allows_enrollment=False)
    assert (await client.post("/api/enroll", **form)).status_code == 403
    client = create_client(model, output_directory=tmp_path / "model")
    assert (await client.post("/api/enroll", **form)).json()["classes"][-1] == "new.png"
    assert "new.png" in (await post_image(client)).json()["scores"]
    assert "new.png" in foveate.load(tmp_path / "model").classes
