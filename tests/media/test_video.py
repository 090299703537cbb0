import gc
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest

from robowin import DatasetError
from robowin.media import video_decoder
from tests.support.cameras import video_camera, video_source
from tests.support.video_files import X265, blank_parameter_sets, join, numbered_frame, play, shown_numbers, write_video

FRAMES = 60
CODECS = {
    "av1": {"codec": "libsvtav1"},
    "av1, long GOPs": {"codec": "libsvtav1", "gop": 25},
    "h264": {},
    "h264, one GOP": {"gop": 250, "options": {"sc_threshold": "0"}},
    "h264, B-frames": {"gop": 12, "options": {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}},
    "h264, open GOPs": {"gop": 10, "options": {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}},
    "h264, late start": {"gop": 7, "first_pts": 33},
    "h264, fragmented": {"gop": 7, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "h264, header first": {"muxer": {"movflags": "faststart"}},
    "hevc": {"codec": "libx265"},
    "hevc, open GOPs": {
        "codec": "libx265",
        "gop": 10,
        "options": {"x265-params": f"{X265}:open-gop=1:bframes=3:b-adapt=0:scenecut=0"},
    },
    "mpeg4": {"codec": "mpeg4", "gop": 12},
    "mpeg4, B-frames": {"codec": "mpeg4", "gop": 12, "options": {"bf": "2"}},
    "png": {"codec": "png", "pix_fmt": "rgb24"},
    "vp9": {"codec": "libvpx-vp9", "gop": 12},
}


def noise(count, height, width):
    return list(np.random.default_rng(0).integers(0, 256, (count, height, width, 3), dtype=np.uint8))


@pytest.fixture(scope="module", params=CODECS)
def numbered_video(request, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "numbered.mp4", range(FRAMES), **CODECS[request.param])


@pytest.mark.parametrize("cache", [False, "auto"])
def test_frames_come_back_right_in_any_order(numbered_video, cache):
    expected = play(numbered_video)
    shuffled = np.random.default_rng(0).permutation(FRAMES)
    for order in (
        shuffled,
        np.arange(FRAMES)[::-1],
        np.arange(FRAMES),
        shuffled.repeat(2),
        np.arange(0, FRAMES, 3),
    ):
        for batch_size in (1, 7):
            camera = video_camera(numbered_video, [25, 35], cache=cache)
            batches = [camera.take(order[at : at + batch_size]) for at in range(0, len(order), batch_size)]
            assert shown_numbers(np.concatenate(batches)) == order.tolist()
            assert np.array_equal(np.concatenate(batches), expected[order])


@pytest.mark.parametrize("cache", [False, "auto"])
def test_threads_share_a_camera(numbered_video, cache):
    camera = video_camera(numbered_video, FRAMES, cache=cache)
    batches = np.random.default_rng(1).integers(0, FRAMES, (40, 3, 2))
    with ThreadPoolExecutor(6) as pool:
        assert [shown_numbers(frames) for frames in pool.map(camera.take, batches)] == batches.tolist()


@pytest.mark.parametrize(("suffix", "codec"), [(".mkv", "libx264"), (".webm", "libvpx-vp9"), (".avi", "mpeg4")])
def test_other_containers(tmp_path, suffix, codec):
    path = write_video(tmp_path / f"video{suffix}", range(20), codec=codec, gop=6)
    assert shown_numbers(video_camera(path, 20).take(np.array([19, 3, 8, 0]))) == [19, 3, 8, 0]


@pytest.mark.parametrize(
    ("codec", "settings", "stated_once"),
    [
        ("libx264", {"x264-params": "repeat-headers=1"}, False),
        ("libx264", {"x264-params": "repeat-headers=1:open-gop=1:b-adapt=0:scenecut=0"}, True),
        ("libx265", {"x265-params": f"{X265}:repeat-headers=1:sao=0:signhide=0"}, False),
    ],
)
def test_joined_episodes_that_were_encoded_with_other_settings(tmp_path, codec, settings, stated_once):
    parts = [
        write_video(tmp_path / "a.mp4", range(20), codec=codec, gop=5, options={"crf": "10"}),
        write_video(tmp_path / "b.mp4", range(20, 40), codec=codec, gop=5, options={"crf": "30", **settings}),
    ]
    path = join(tmp_path / "joined.mp4", parts)
    if stated_once:
        blank_parameter_sets(path, slice(-3, None))
    camera = video_camera(path, [20, 20])
    expected = np.concatenate([play(part) for part in parts])
    for row in (37, 2, 22, 18, 31, 6):
        assert np.array_equal(camera.take(np.array([row]))[0], expected[row])


def test_frames_hidden_by_an_edit_list_are_not_counted(tmp_path):
    path = write_video(tmp_path / "cut.mp4", range(20), gop=10, first_pts=-3, options={"sc_threshold": "0"})
    assert shown_numbers(video_camera(path, 17).take(np.arange(17))) == shown_numbers(play(path)) == [*range(3, 20)]


COLOURS = [
    {},
    {"colorspace": 1},
    {"colorspace": 1, "color_range": 2},
    {"colorspace": 9},
    {"pix_fmt": "yuvj420p"},
    {"pix_fmt": "yuv444p"},
    {"pix_fmt": "yuv422p"},
    {"pix_fmt": "yuv420p10le"},
    {"pix_fmt": "rgb24", "codec": "libx264rgb"},
    {"codec": "libsvtav1", "color_range": 2},
    # With B-frames, x265 gives a video of two frames random decoding times, which the muxer may refuse.
    {"codec": "libx265", "colorspace": 1, "options": {"x265-params": f"{X265}:bframes=0"}},
    {"codec": "mpeg4"},
]


def decode_with_torchcodec(path):
    try:
        from torchcodec.decoders import VideoDecoder
    except (ImportError, RuntimeError, OSError):
        pytest.skip("needs torchcodec and FFmpeg's shared libraries")
    return VideoDecoder(path)[:].numpy()


@pytest.mark.parametrize("width", [84, 424, 854])
@pytest.mark.parametrize("colour", COLOURS, ids=str)
def test_pixels_equal_torchcodecs(tmp_path, width, colour):
    path = write_video(tmp_path / "noise.mp4", noise(2, 64, width), **colour)
    assert np.array_equal(video_camera(path, 2).take(np.arange(2)), decode_with_torchcodec(path))


@pytest.mark.parametrize("size", [(32, 84), (300, 424), (288, 320)])
@pytest.mark.parametrize("colour", COLOURS, ids=str)
def test_cached_pixels_equal_decoded_ones(tmp_path, size, colour):
    path = write_video(tmp_path / "noise.mp4", noise(2, *size), **colour)
    expected = video_camera(path, 2).take(np.arange(2))
    for cache in ("auto", tmp_path / "cache"):
        camera = video_camera(path, 2, cache=cache)
        assert np.array_equal(camera.take(np.arange(2)), expected)
        assert np.array_equal(camera.take(np.arange(2)), expected)
        assert camera.cache_info().hits == 2


def test_a_turned_video_is_shown_upright(tmp_path):
    path = write_video(tmp_path / "turned.mp4", range(4))
    upright = play(path)
    data = path.read_bytes()
    matrix = data.index(b"tkhd") + 44
    path.write_bytes(data[:matrix] + struct.pack(">5i", 0, -65536, 0, 65536, 0) + data[matrix + 20 :])
    if hasattr(av.VideoFrame, "rotation"):
        with av.open(str(path)) as container:
            assert next(container.decode(video=0)).rotation == 90
    assert np.array_equal(video_camera(path, 4).take(np.arange(4)), np.rot90(upright, axes=(2, 3)))


@pytest.mark.parametrize("mirror", [(-1, 0, 0, 0, 1), (1, 0, 0, 0, -1), (0, 1, 0, 1, 0), (0, -1, 0, -1, 0)], ids=str)
def test_a_mirrored_video_reads_as_in_torchcodec(tmp_path, mirror):
    path = write_video(tmp_path / "mirrored.mp4", noise(2, 32, 48))
    data = path.read_bytes()
    matrix = data.index(b"tkhd") + 44
    path.write_bytes(data[:matrix] + struct.pack(">5i", *(value << 16 for value in mirror)) + data[matrix + 20 :])
    assert np.array_equal(video_camera(path, 2).take(np.arange(2)), decode_with_torchcodec(path))


def list_idle_files(folder):
    """The names of the files in `folder` that an idle decoder last read, the stalest first."""
    paths = [Path(decoder.file.path) for decoder in video_decoder._pool.idle]
    return [path.name for path in paths if path.parent == folder]


@pytest.mark.parametrize(("room_in_frames", "expected"), [(0, ["3.mp4"]), (20, ["2.mp4", "3.mp4"])])
def test_idle_decoders_are_bounded_by_bytes(tmp_path, monkeypatch, room_in_frames, expected):
    monkeypatch.setattr(video_decoder, "MAX_IDLE_BYTES", room_in_frames * 256 * 256 * 3 // 2)
    frames = [numbered_frame(number, 256, 256) for number in range(2)]
    cameras = [video_camera(write_video(tmp_path / f"{number}.mp4", frames), 2) for number in range(4)]
    for camera in cameras:
        assert shown_numbers(camera.take(np.array([1]))) == [1]
    assert list_idle_files(tmp_path) == expected


@pytest.mark.parametrize("image_size", [None, (24, 32)])
def test_idle_decoders_go_with_their_source(tmp_path, image_size):
    paths = [write_video(tmp_path / name, range(4)) for name in ("kept.mp4", "dropped.mp4")]
    kept, dropped = (video_camera(path, 4, image_size=image_size) for path in paths)
    kept.take(np.array([1]))
    dropped.take(np.array([1]))
    assert list_idle_files(tmp_path) == ["kept.mp4", "dropped.mp4"]
    del dropped
    gc.collect()
    assert list_idle_files(tmp_path) == ["kept.mp4"]


@pytest.mark.parametrize("cache", [False, "auto"])
@pytest.mark.parametrize("codec", ["libsvtav1", "libx264", "libx265", "mpeg4"])
def test_a_corrupt_packet_raises_only_for_the_frames_that_need_it(tmp_path, codec, cache):
    path = write_video(tmp_path / "video.mp4", range(12), codec=codec, gop=4, options={"bf": "0"})
    with av.open(str(path)) as container:
        packet = [packet for packet in container.demux() if packet.is_keyframe][-1]
        spoiled = round(packet.pts * packet.time_base * 10)
        data = bytearray(path.read_bytes())
        data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(data)
    camera = video_camera(path, [6, 6], cache=cache)
    with pytest.raises(DatasetError, match=rf"video\.mp4 \(episode 1\): a corrupt packet spoils frame {spoiled}"):
        camera.take(np.array([spoiled]))
    with pytest.raises(DatasetError, match="corrupt"):
        camera.take(np.array([11]))
    assert shown_numbers(camera.take(np.arange(4))) == [0, 1, 2, 3]


def test_a_blank_packet_never_leaves_later_frames_wrong(tmp_path):
    path = write_video(tmp_path / "video.mp4", range(8), codec="libsvtav1", gop=4)
    expected = play(path)
    data = path.read_bytes()
    with av.open(str(path)) as container:
        spans = [(packet.pos, packet.size) for packet in container.demux() if packet.size]
    for spoiled, (start, size) in list(enumerate(spans))[1:]:
        (path := tmp_path / f"{spoiled}.mp4").write_bytes(data[:start] + bytes(size) + data[start + size :])
        for row in range(8):
            try:
                assert np.array_equal(video_camera(path, 8).take(np.array([row]))[0], expected[row])
            except DatasetError:
                assert row // 4 == spoiled // 4


@pytest.mark.parametrize("muxer", [{}, {"movflags": "faststart"}])
def test_a_spoiled_file_gives_right_frames_or_a_dataset_error(tmp_path, muxer):
    data = write_video(tmp_path / "video.mp4", range(12), muxer=muxer).read_bytes()
    for size in range(0, len(data), 97):
        (path := tmp_path / f"{size}.mp4").write_bytes(data[:size])
        try:
            assert shown_numbers(video_camera(path, 12).take(np.arange(12))) == [*range(12)]
        except DatasetError as error:
            assert error.damage[0].file == str(path)
            assert error.damage[0].episodes == (0,)


def test_an_absurd_frame_count_is_refused(tmp_path):
    data = write_video(tmp_path / "video.mp4", range(4)).read_bytes()
    at = data.index(b"stsz") + 8
    (path := tmp_path / "absurd.mp4").write_bytes(data[:at] + struct.pack(">2I", 1, 2**32 - 1) + data[at + 8 :])
    assert "claims 4,294,967,295 frames" in video_source(path, 4).damage()[0].cause


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mp4", range(4))
    (path := tmp_path / "video.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert "no MP4, Matroska or AVI video" in video_source(path, 4).damage()[0].cause


def test_a_video_rewritten_after_opening_is_refused(tmp_path):
    camera = video_camera(write_video(tmp_path / "video.mp4", range(8)), 8)
    camera.take(np.array([0]))
    write_video(tmp_path / "video.mp4", range(100, 109))
    with pytest.raises(DatasetError, match="changed after the dataset was opened"):
        camera.take(np.array([5]))


def test_intra_refresh_is_named_as_a_cause(tmp_path):
    options = {"x264-params": "intra-refresh=1:bframes=0:scenecut=0"}
    path = write_video(tmp_path / "video.mp4", noise(40, 64, 160), gop=10, options=options)
    with pytest.raises(DatasetError, match="intra refresh"):
        video_camera(path, 40).take(np.array([31]))
