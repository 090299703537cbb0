"""Inside an H.264 or HEVC packet: a chain of units, each after its length in four bytes."""

from collections.abc import Iterator

from robowin.media.video_index import VideoFormat

H264_CLOSED_KEYFRAME = 5
PARAMETER_SET_TYPES = {"h264": (7, 8), "hevc": (32, 33, 34)}


def has_units(format: VideoFormat) -> bool:
    """The other form, with start codes and no header of version 1, repeats its parameter sets by itself."""
    return format.codec in PARAMETER_SET_TYPES and (format.extradata or b"").startswith(b"\1")


def parameter_sets(codec: str, packet: memoryview) -> bytes:
    """The units that replace the decoder's settings from the file's header."""
    return b"".join(unit for kind, unit in _units(codec, packet) if kind in PARAMETER_SET_TYPES[codec])


def is_open_h264_keyframe(codec: str, packet: memoryview) -> bool:
    return codec == "h264" and all(kind != H264_CLOSED_KEYFRAME for kind, _ in _units(codec, packet))


def _units(codec: str, packet: memoryview) -> Iterator[tuple[int, memoryview]]:
    while len(packet) > 4:
        end = 4 + int.from_bytes(packet[:4])
        yield packet[4] & 0x1F if codec == "h264" else packet[4] >> 1, packet[:end]
        packet = packet[end:]
