"""Videos whose containers leave something out, or say it in an unusual way."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from robowin import DatasetError
from robowin.media import video_index
from robowin.media.remux import Segment, add_stream_like, can_copy, remux
from tests.support.cameras import video_camera, video_source
from tests.support.video_files import X265, numbered_frame, play, shown_numbers, write_video

FRAMES = 24
B_FRAMES = "bframes=3:b-adapt=0:scenecut=0"
REORDERED = {
    "h264": {"options": {"x264-params": B_FRAMES}},
    "h264, open GOPs": {"options": {"x264-params": f"{B_FRAMES}:open-gop=1"}},
    "hevc": {"codec": "libx265", "options": {"x265-params": f"{X265}:{B_FRAMES}"}},
    "mpeg4": {"codec": "mpeg4", "options": {"bf": "2"}},
}
PARENTS = (b"moov", b"trak", b"edts", b"mdia", b"minf", b"stbl")
QUARTER_TURN = struct.pack(">5i", 0, -65536, 0, 65536, 0)


def assert_reads(path, expected, **options):
    """The rows are the `expected` frames, in a shuffled batch and one by one, with a cache and without."""
    rows = np.random.default_rng(0).permutation(len(expected))
    assert np.array_equal(video_camera(path, len(rows), **options).take(rows), expected[rows])
    for cache in (False, "auto"):
        camera = video_camera(path, len(rows), cache=cache, **options)
        for row in rows:
            assert np.array_equal(camera.take(np.array([row]))[0], expected[row])


def read_box(path, name):
    data = path.read_bytes()
    at = data.rindex(name)
    return data[at + 4 : at - 4 + int.from_bytes(data[at - 4 : at], "big")]


def replace_box(path, name, content):
    """Give a box other content, or remove it. The header comes last in the file, so no packet moves."""

    def rewrite(data):
        rewritten = b""
        while data:
            size, kind = struct.unpack_from(">I4s", data)
            body = content if kind == name else rewrite(data[8:size]) if kind in PARENTS else data[8:size]
            if body is not None:
                rewritten += struct.pack(">I4s", 8 + len(body), kind) + body
            data = data[size:]
        return rewritten

    path.write_bytes(rewrite(path.read_bytes()))


def table(*rows):
    return struct.pack(">2I", 0, len(rows)) + np.array(rows, ">i4").tobytes()


def copy_packets(path, sources, first_pts=0):
    """Join videos with their packets stamped in the order of decoding, as a copy of a raw stream has them."""
    with av.open(str(path), "w") as target, av.open(str(sources[0])) as first:
        stream = add_stream_like(target, first.streams.video[0])
        number = first_pts
        for source in sources:
            with av.open(str(source)) as container:
                for packet in (packet for packet in container.demux() if packet.size):
                    packet.stream = stream
                    packet.time_base = Fraction(1, 10)
                    packet.pts = packet.dts = number
                    packet.duration = 1
                    target.mux(packet)
                    number += 1
    return path


@pytest.mark.parametrize(("suffix", "first_pts"), [(".mp4", 0), (".mp4", -2), (".mkv", 0)])
@pytest.mark.parametrize("settings", REORDERED)
def test_b_frames_whose_order_the_file_does_not_state(tmp_path, settings, suffix, first_pts):
    source = write_video(tmp_path / "source.mp4", range(FRAMES), gop=10, **REORDERED[settings])
    assert_reads(copy_packets(tmp_path / f"copy{suffix}", [source], first_pts), play(source))


@pytest.mark.parametrize("settings", ["h264", "h264, open GOPs", "mpeg4"])
def test_b_frames_in_avi(tmp_path, settings):
    path = write_video(tmp_path / "video.avi", range(FRAMES), gop=10, **REORDERED[settings])
    assert shown_numbers(play(path)) == [*range(FRAMES)]
    assert_reads(path, play(path))


@pytest.mark.parametrize("gop", [1, 2, 10])
def test_ordinary_files_and_their_copies_are_indexed_without_decoding(tmp_path, monkeypatch, gop):
    path = write_video(tmp_path / "video.mp4", range(FRAMES), gop=gop, **REORDERED["h264"])
    source = video_source(path, FRAMES)
    remux([Segment(source.files[0], source.index(0), range(FRAMES))], tmp_path / "copy.mp4", Fraction(10))
    monkeypatch.delattr(video_index, "_find_presentation_order")
    monkeypatch.delattr(video_index, "_scan_keyframes")
    assert_reads(path, play(path))
    assert_reads(tmp_path / "copy.mp4", play(path))


@pytest.mark.parametrize(
    "settings",
    [
        *REORDERED.values(),
        {"options": {"bf": "0", "sc_threshold": "0"}},
        {"codec": "libx265", "options": {"x265-params": f"{X265}:bframes=0:scenecut=0"}},
        {"codec": "libsvtav1"},
        {"codec": "libvpx-vp9"},
        {"codec": "mpeg4"},
    ],
    ids=str,
)
def test_a_file_with_no_table_of_keyframes(tmp_path, settings):
    path = write_video(tmp_path / "video.mp4", range(FRAMES), gop=10, **settings)
    expected = play(path)
    gops = [video_source(path, FRAMES).index(0).find_gop(frame) for frame in range(FRAMES)]
    replace_box(path, b"stss", None)
    assert_reads(path, expected)
    assert [video_source(path, FRAMES).index(0).find_gop(frame) for frame in range(FRAMES)] == gops


@pytest.mark.parametrize("turns_track", [False, True])
def test_the_movies_rotation_adds_to_the_tracks(tmp_path, turns_track):
    path = write_video(tmp_path / "video.mp4", range(4))
    stored = play(path)
    for name, at in [(b"mvhd", 36), (b"tkhd", 40)][: 1 + turns_track]:
        box = read_box(path, name)
        replace_box(path, name, box[:at] + QUARTER_TURN + box[at + 20 :])
    if hasattr(av.VideoFrame, "rotation"):
        with av.open(str(path)) as container:
            assert next(container.decode(video=0)).rotation % 360 == 90 * (1 + turns_track)
    assert_reads(path, np.rot90(stored, 1 + turns_track, axes=(2, 3)))


@pytest.mark.skipif(av.library_versions["libavformat"] < (61,), reason="older FFmpeg writes no rotation to Matroska")
@pytest.mark.skipif(video_index.PYAV_VERSION < (14, 2), reason="older PyAV cannot copy a rotation to Matroska")
def test_rotation_in_matroska(tmp_path):
    source = write_video(tmp_path / "video.mp4", range(4), options={"bf": "0"})
    box = read_box(source, b"tkhd")
    replace_box(source, b"tkhd", box[:40] + QUARTER_TURN + box[60:])
    assert_reads(copy_packets(tmp_path / "copy.mkv", [source]), np.rot90(play(source), axes=(2, 3)))


def join_with_two_entries(path, parts):
    """Join two videos of ten frames, each under its own sample entry."""
    copy_packets(path, parts)
    with av.open(str(path)) as container:
        offsets = [packet.pos for packet in container.demux() if packet.size]
    entries = [read_box(part, b"stsd")[8:] for part in parts]
    replace_box(path, b"stsd", struct.pack(">2I", 0, 2) + b"".join(entries))
    replace_box(path, b"stco", table(offsets[0], offsets[10]))
    replace_box(path, b"stsc", table((1, 10, 1), (2, 10, 2)))
    return path


@pytest.mark.parametrize(
    ("codec", "first", "second"),
    [
        ("libx264", {"bf": "0"}, {"bf": "0"}),
        ("libx264", {"bf": "0"}, {"bf": "0", "crf": "35", "coder": "0"}),
        ("libx265", {"x265-params": f"{X265}:bframes=0"}, {"x265-params": f"{X265}:bframes=0:sao=0:signhide=0"}),
    ],
)
def test_several_sample_entries(tmp_path, codec, first, second):
    parts = [
        write_video(tmp_path / "a.mp4", range(10), codec=codec, gop=5, options=first),
        write_video(tmp_path / "b.mp4", range(10, 20), codec=codec, gop=5, options=second),
    ]
    path = join_with_two_entries(tmp_path / "joined.mp4", parts)
    assert_reads(path, np.concatenate([play(part) for part in parts]))
    assert can_copy(video_source(path, 20).format) == (first == second)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_unstated_b_frames_that_begin_midway_give_no_wrong_frame(tmp_path, codec):
    plain = {"x264-params": "bframes=0"} if codec == "h264" else {"x265-params": f"{X265}:bframes=0"}
    parts = [
        write_video(tmp_path / "a.mp4", range(10), gop=10, **REORDERED[codec] | {"options": plain}),
        write_video(tmp_path / "b.mp4", range(10, 20), gop=10, **REORDERED[codec]),
    ]
    path = join_with_two_entries(tmp_path / "joined.mp4", parts)
    for row in range(20):
        try:
            assert shown_numbers(video_camera(path, [10, 10]).take(np.array([row]))) == [row]
        except DatasetError as error:
            assert row >= 10
            assert "does not state their order" in str(error)


def test_a_size_that_changes_within_a_file_needs_image_size(tmp_path):
    parts = [
        write_video(tmp_path / "a.mp4", range(10), options={"bf": "0"}),
        write_video(tmp_path / "b.mp4", [numbered_frame(n, 64, 96) for n in range(10, 20)], options={"bf": "0"}),
    ]
    path = join_with_two_entries(tmp_path / "joined.mp4", parts)
    rows = np.random.default_rng(0).permutation(20)
    assert shown_numbers(video_camera(path, [10, 10], image_size=(24, 32)).take(rows)) == rows.tolist()
    with pytest.raises(DatasetError, match="Pass image_size"):
        video_camera(path, [10, 10]).take(rows)


@pytest.mark.parametrize("settings", [{"options": {"bf": "0"}}, REORDERED["h264"]], ids=str)
@pytest.mark.parametrize("spans", [[(0, 13), (13, 24)], [(2, 7), (15, 23)], [(10, 20), (0, 12)]], ids=str)
def test_two_edits(tmp_path, spans, settings):
    path = write_video(tmp_path / "video.mp4", range(FRAMES), gop=10, fps=30, **settings)
    stored = play(path)
    (start,) = struct.unpack_from(">i", read_box(path, b"elst"), 12)
    (ticks,) = struct.unpack_from(">i", read_box(path, b"stts"), 12)
    (scale,) = struct.unpack_from(">i", read_box(path, b"mvhd"), 12)
    edits = [(np.ceil((stop - first) * scale / 30), start + first * ticks, 1 << 16) for first, stop in spans]
    replace_box(path, b"elst", table(*edits))
    assert_reads(path, np.concatenate([stored[first:stop] for first, stop in spans]), fps=30)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_tags_that_are_not_utf8(tmp_path, suffix):
    path = write_video(tmp_path / f"video{suffix}", range(6), codec="mpeg4")
    expected = play(path)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xe9\xff\xe9\xff"))
    video_index._known_formats.clear()
    assert_reads(path, expected)
