import pickle
import sys

import av
import numpy as np
import pytest
from video_data import create_frames, damage_frame, get_frame_number, list_packets, write_video

from foveate import FoveateError, read_video
from foveate.data.image import ImageLoader
from foveate.data.video import decoding
from foveate.data.video.frames import VideoReader


def load_image(frame):
    return ImageLoader().load(frame).image


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        *((f"a.{x}", "libx264", "yuv420p") for x in ("mp4", "MOV", "mkv", "avi", "ts", "flv")),
        ("a.mp4", "libx264", "yuv420p10le"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.avi", "mjpeg", "yuvj420p"),
    ],
)
def test_frames_have_their_index_timestamp_and_colors(tmp_path, name, codec, pixel_format):
    path = write_video(tmp_path / name, create_frames(24), codec, pixel_format)
    frames = list(read_video(path, frame_stride=5))
    assert [(x.index, x.timestamp) for x in frames] == [(i, i / 10) for i in range(0, 24, 5)]
    assert [get_frame_number(load_image(frame)) for frame in frames] == [0, 5, 10, 15, 20]
    assert load_image(frames[1]).getpixel((4, 4)) == pytest.approx((255, 0, 0), abs=8)


def test_variable_frame_rate_keeps_its_timestamps(tmp_path):
    path = write_video(tmp_path / "a.mkv", create_frames(4), times=[0, 1, 30, 32])
    assert [frame.timestamp for frame in read_video(path)] == [0, 0.1, 3, 3.2]


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_metadata_is_applied(tmp_path, degrees, hflip):
    arrays = create_frames(2)
    [frame, _] = read_video(write_video(tmp_path / "a.mp4", arrays, degrees=degrees, hflip=hflip))
    expected = np.rot90(arrays[0], degrees // 90)[:, :: -1 if hflip else 1]
    loaded = ImageLoader().load(frame)
    assert (loaded.height, loaded.width) == expected.shape[:2]
    assert np.abs(np.asarray(loaded.image, float) - expected).mean() < 3


def test_large_frame_is_reduced_but_reports_its_size(tmp_path):
    [frame] = read_video(write_video(tmp_path / "a.mp4", create_frames(1, 322, 200), degrees=90))
    loaded = ImageLoader().load(frame, min_size=50)
    assert (loaded.image.size, loaded.width, loaded.height) == ((50, 81), 200, 322)


@pytest.mark.parametrize("damaged_index", [0, 4, 8, 23])
def test_damaged_frame_is_reported_and_the_others_keep_their_index(tmp_path, damaged_index):
    path = damage_frame(write_video(tmp_path / "a.mp4", create_frames(24)), damaged_index)
    frames = list(read_video(path))
    assert [(x.index, x.timestamp) for x in frames] == [(i, i / 10) for i in range(24)]
    with pytest.raises(FoveateError, match=f"frame {damaged_index} "):
        load_image(frames[damaged_index])
    intact_frames = [x for x in frames if x.index // 8 != damaged_index // 8]
    assert all(get_frame_number(load_image(frame)) == frame.index for frame in intact_frames)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_truncated_video_ends_with_an_error(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", create_frames(24))
    path.write_bytes(path.read_bytes()[: list_packets(path)[8][0]])
    *frames, last_frame = read_video(path)
    assert [get_frame_number(load_image(frame)) for frame in frames] == [*range(8)]
    assert last_frame.index is None and "truncated" in str(last_frame.error)


def test_longer_audio_is_not_taken_for_truncation(tmp_path):
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        video = container.add_stream("mpeg4", 10, width=64, height=48)
        audio = container.add_stream("pcm_s16le", 8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 40_000), np.int16), "s16", "mono")
        samples.sample_rate, samples.pts = 8000, 0
        container.mux(video.encode(av.VideoFrame.from_ndarray(create_frames(1)[0])))
        container.mux([*video.encode(), *audio.encode(samples), *audio.encode()])
    assert [(frame.index, frame.error) for frame in read_video(path)] == [(0, None)]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "not a video",
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_or_other_text_is_not_a_video(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.ts", create_frames(10))
    (tmp_path / "a.mp4").write_text(text)
    [frame] = read_video("a.mp4")
    assert frame.error.subject == "a.mp4"


def test_url_is_not_opened(tmp_path):
    [frame] = read_video(write_video(tmp_path / "a.mp4", create_frames(2)).as_uri())
    assert frame.error.cause == "no such file"


def test_oversized_frames_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_FRAME_PIXEL_COUNT", 1000)
    [frame] = read_video(write_video(tmp_path / "a.mp4", create_frames(2)))
    assert "megapixels" in frame.error.cause


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    [frame] = read_video(tmp_path / "a.mp4")
    assert "foveate[video]" in frame.error.remedy


@pytest.mark.parametrize("frame_stride", [0, -1, 1.5])
def test_invalid_stride_is_rejected(frame_stride):
    with pytest.raises(FoveateError, match="frame_stride"):
        read_video("a.mp4", frame_stride)


def test_frames_are_read_by_index_in_any_order(tmp_path):
    reader = VideoReader(write_video(tmp_path / "a.mp4", create_frames(24)))
    for index in (5, 5, 20, 3, 23):
        assert get_frame_number(load_image(reader.read_frame(index))) == index
    with pytest.raises(FoveateError, match="24"):
        reader.read_frame(24)
    assert get_frame_number(load_image(pickle.loads(pickle.dumps(reader)).read_frame(7))) == 7
