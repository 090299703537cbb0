"""Keyframes and parameter sets, found in a packet's bytes without decoding it.

H.264 and HEVC packets are chains of NAL units. Other codecs tell a keyframe in their first few bytes.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from robowin.media.video_index import VideoFormat

CLOSED_KEYFRAME_TYPES = {"h264": (5,), "hevc": (19, 20)}
KEYFRAME_TYPES = {"h264": (5,), "hevc": (16, 17, 18, 19, 20, 21)}
PARAMETER_SET_TYPES = {"h264": (7, 8), "hevc": (32, 33, 34)}
H264_RECOVERY_POINT = b"\6\6"
MPEG4_PICTURE_START = b"\0\0\1\xb6"
AV1_SEQUENCE_HEADER = 1
AV1_TEMPORAL_DELIMITER = b"\x12\0"


def is_length_prefixed(format: "VideoFormat") -> bool:
    """Whether packets are NAL units that each follow their length, with parameter sets in an `avcC` or `hvcC` header.

    The other form, Annex B, has start codes and repeats its parameter sets by itself.
    """
    return format.codec in PARAMETER_SET_TYPES and (format.extradata or b"").startswith(b"\1")


def parse_keyframe(codec: str, packet: memoryview) -> tuple[bytes, bool]:
    """Return a keyframe's parameter sets, which replace those of the file's header, and whether its GOP is closed."""
    sets = b""
    while len(packet) > 4:
        end = 4 + int.from_bytes(packet[:4], "big")
        kind = _get_nal_type(codec, packet[4])
        if kind in PARAMETER_SET_TYPES[codec]:
            sets += packet[:end]
        elif kind in CLOSED_KEYFRAME_TYPES[codec]:
            return sets, True
        packet = packet[end:]
    return sets, False


def is_closed_keyframe(codec: str, keyframe: bytes) -> bool:
    """Whether a keyframe starts a closed GOP, and so may follow the packets of any other video."""
    return codec not in CLOSED_KEYFRAME_TYPES or parse_keyframe(codec, memoryview(keyframe))[1]


def may_be_keyframe(format: "VideoFormat", packet: bytes) -> bool:
    """Whether decoding may start at `packet`, as far as its own header tells."""
    codec = format.codec
    if not packet:
        return False
    if codec in KEYFRAME_TYPES:
        return any(
            _get_nal_type(codec, head[0]) in KEYFRAME_TYPES[codec] or (codec == "h264" and head == H264_RECOVERY_POINT)
            for head in _read_nal_headers(format, packet)
            if head
        )
    if codec == "av1":
        return any(byte >> 3 == AV1_SEQUENCE_HEADER for byte in packet.removeprefix(AV1_TEMPORAL_DELIMITER)[:1])
    if codec == "vp9":
        # The bits for a repeated frame and for a predicted one. Profile 3 has one more bit before them.
        return not packet[0] & (0b0110 if packet[0] & 0x30 == 0x30 else 0b1100)
    if codec == "vp8":
        return not packet[0] & 1
    if codec == "mpeg4":
        return any(byte >> 6 == 0 for byte in packet.partition(MPEG4_PICTURE_START)[2][:1])
    return True


def parse_parameter_sets(codec: str, header: bytes) -> bytes:
    """Return the parameter sets of an `avcC` or `hvcC` box, as NAL units that can go before a keyframe."""
    sets = b""
    at = 5 if codec == "h264" else 23
    for array in range(2 if codec == "h264" else header[22]):
        if codec == "h264":
            count = header[at] if array else header[at] & 0x1F
            at += 1
        else:
            count = int.from_bytes(header[at + 1 : at + 3], "big")
            at += 3
        for _ in range(count):
            end = at + 2 + int.from_bytes(header[at : at + 2], "big")
            sets += b"\0\0" + header[at:end]
            at = end
    return sets


def _get_nal_type(codec: str, first_byte: int) -> int:
    return first_byte & 0x1F if codec == "h264" else first_byte >> 1


def _read_nal_headers(format: "VideoFormat", packet: bytes) -> Iterator[bytes]:
    """Yield the first two bytes of each NAL unit."""
    if not (format.extradata and is_length_prefixed(format)):
        yield from (unit[:2] for unit in packet.split(b"\0\0\1")[1:])
        return
    width = 1 + (format.extradata[4 if format.codec == "h264" else 21] & 3)
    at = 0
    while at + width < len(packet):
        yield packet[at + width : at + width + 2]
        at += width + int.from_bytes(packet[at : at + width], "big")
