"""Small synthetic videos, in which a frame's gray level is ten times its index."""

import av
import numpy as np

FRAME_RATE = 10
H264_OPTIONS = {"g": "8", "bf": "2", "b_strategy": "0", "sc_threshold": "0", "crf": "10"}


def create_frames(count, width=64, height=48):
    frames = np.zeros((count, height, width, 3), np.uint8)
    frames += (10 * np.arange(count) % 250).astype(np.uint8)[:, None, None, None]
    frames[:, :16, :16] = 255, 0, 0
    return frames


def get_frame_number(image):
    return round(image.getpixel((image.width // 2, image.height // 2))[1] / 10)


def write_video(path, frames, codec="libx264", pixel_format="yuv420p", times=None, **rotation):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, FRAME_RATE, H264_OPTIONS if "264" in codec else {})
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = frames[0].shape[:2], pixel_format
        if rotation:
            stream.set_display_rotation(**rotation)
        for time, array in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(array)
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def list_packets(path):
    """Return the byte offset and size of each frame's packet, in presentation order."""
    with av.open(str(path)) as container:
        packets = sorted((x.pts, x.pos, x.size) for x in container.demux() if x.size)
    return [packet[1:] for packet in packets]


def damage_frame(path, index):
    (offset, size), content = list_packets(path)[index], bytearray(path.read_bytes())
    content[offset : offset + size] = b"\xff" * size
    path.write_bytes(content)
    return path
