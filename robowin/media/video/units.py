"""Inside an H.264 or HEVC packet: a chain of units, each after its length in four bytes."""

from robowin.media.video.index import VideoFormat

CLOSED_KEYFRAME_TYPES = {"h264": (5,), "hevc": (19, 20)}
PARAMETER_SET_TYPES = {"h264": (7, 8), "hevc": (32, 33, 34)}


def has_units(format: VideoFormat) -> bool:
    """The other form, with start codes and no header of version 1, repeats its parameter sets by itself."""
    return format.codec in PARAMETER_SET_TYPES and (format.extradata or b"").startswith(b"\1")


def read_keyframe(codec: str, packet: memoryview) -> tuple[bytes, bool]:
    """Its parameter sets, which replace those of the file's header, and whether it is closed to earlier frames."""
    sets = b""
    while len(packet) > 4:
        end, kind = 4 + int.from_bytes(packet[:4], "big"), packet[4] & 0x1F if codec == "h264" else packet[4] >> 1
        if kind in PARAMETER_SET_TYPES[codec]:
            sets += packet[:end]
        elif kind in CLOSED_KEYFRAME_TYPES[codec]:
            return sets, True
        packet = packet[end:]
    return sets, False


def starts_afresh(codec: str, keyframe: bytes) -> bool:
    """Whether a keyframe may follow the packets of any other video."""
    return codec not in CLOSED_KEYFRAME_TYPES or read_keyframe(codec, memoryview(keyframe))[1]
