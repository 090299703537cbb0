"""Frames that show their own number, through any lossy codec, and videos of them."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from robowin.io.system import keep_priority
from robowin.media.remux import add_stream_like
from robowin.media.video_index import PYAV_VERSION

BITS = 12
# The cutree of x265 writes out of bounds on frames under 64 pixels wide.
X265 = "log-level=none:cutree=0"
# libaom's quicker realtime mode aborts the process on frames this small.
DEFAULT_OPTIONS = {"libx265": {"x265-params": X265}, "libaom-av1": {"cpu-used": "8", "lag-in-frames": "0"}}


def numbered_frame(number, height=32, width=48):
    """uint8 `[H, W, 3]`: the number's bits as a 3 by 4 grid of light and dark cells, tinted."""
    bits = ((number >> np.arange(BITS)) & 1).reshape(3, 4)
    grid = bits[np.arange(height) * 3 // height][:, np.arange(width) * 4 // width]
    return (grid[..., None] * 170 + np.array([60, 35, 15])).astype(np.uint8)


def shown_numbers(frames):
    """The numbers that frames `[..., 3, H, W]` show, uint8 or in [0, 1], as an int or nested lists."""
    frames = np.asarray(frames)
    green = frames[..., 1, :, :] / (255 if frames.dtype == np.uint8 else 1)
    height, width = green.shape[-2:]
    centres = green[..., (2 * np.arange(3) + 1) * height // 6, :][..., (2 * np.arange(4) + 1) * width // 8]
    return ((centres > 0.47).reshape(*green.shape[:-2], BITS) @ (1 << np.arange(BITS))).tolist()


def encode_frame(frame, format="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, format)
    return buffer.getvalue()


def write_video(
    path,
    frames,
    *,
    codec="libx264",
    fps=10,
    gop=2,
    pix_fmt="yuv420p",
    first_pts=0,
    options=None,
    muxer=None,
    **tags,
):
    """Encode RGB arrays `[H, W, 3]`, or numbers as numbered frames. `tags` are set on the codec context."""
    frames = [frame if np.ndim(frame) else numbered_frame(frame) for frame in frames]
    # PyAV 14.0 has no SVT-AV1, and that of the next few versions refuses small frames.
    if codec == "libsvtav1" and PYAV_VERSION < (15, 0):
        codec = "libaom-av1"
    rate = Fraction(fps).limit_denominator(1001)
    path.parent.mkdir(parents=True, exist_ok=True)
    with keep_priority(), av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(
            codec, rate, options={"g": str(gop), **DEFAULT_OPTIONS.get(codec, {}), **(options or {})}
        )
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = pix_fmt
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for position, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = first_pts + position
            frame.time_base = 1 / rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def play(path):
    """Decode every frame from start to end with PyAV alone, as uint8 `[N, 3, H, W]`."""
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24").transpose(2, 0, 1) for frame in container.decode(video=0)])


def join(path, parts):
    """Copy the packets of equally long videos into one file, which keeps only the first one's header."""
    with av.open(str(path), "w") as target:
        for place, part in enumerate(parts):
            with av.open(str(part)) as source:
                video = source.streams.video[0]
                stream = target.streams.video[0] if place else add_stream_like(target, video)
                for packet in (packet for packet in source.demux() if packet.size):
                    packet.pts += place * video.duration
                    packet.dts += place * video.duration
                    packet.stream = stream
                    target.mux(packet)
    return path


def blank_parameter_sets(path, keyframes):
    """Turn the two NAL units that open each of those H.264 keyframes into filler."""
    data = bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        for first in [packet.pos for packet in container.demux() if packet.is_keyframe][keyframes]:
            second = first + 4 + int.from_bytes(data[first : first + 4], "big")
            assert (data[first + 4] & 31, data[second + 4] & 31) == (7, 8)
            data[first + 4] = data[second + 4] = 12
    path.write_bytes(data)
