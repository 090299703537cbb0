"""`write_lerobot`: what becomes of cameras, as we and as stock LeRobot read them."""

import ctypes
import io
import os
import platform
import subprocess
import sys
from functools import partial

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from robowin import Encoding, LeRobotDataset, WindowDataset, open_table, write_lerobot
from robowin.cli.simulation import simulate
from tests.support.frame_tables import every
from tests.support.lerobot_folders import CAMERA, edit_data, edited_info, video_name, with_column, write_folder
from tests.support.video_files import (
    X265,
    blank_parameter_sets,
    encode_frame,
    join,
    numbered_frame,
    play,
    shown_numbers,
    write_video,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*open GOPs")

LENGTHS = (5, 9, 7, 11, 6)
B_FRAMES = "bframes=3:b-adapt=0:scenecut=0:keyint=8:min-keyint=8"
FOOTAGE = {
    "av1": {"codec": "libsvtav1"},
    "h264": {"gop": 8, "options": {"x264-params": B_FRAMES}, "first_pts": 3},
    "h264 open": {"gop": 8, "options": {"x264-params": f"{B_FRAMES}:open-gop=1"}},
    "hevc open": {"codec": "libx265", "gop": 8, "options": {"x265-params": f"{X265}:{B_FRAMES}:open-gop=1"}},
    "mpeg4": {"codec": "mpeg4", "gop": 8, "options": {"bf": "2"}},
    "full range": {"color_range": 2, "colorspace": 1, "pix_fmt": "yuv444p"},
}


@pytest.fixture
def target(tmp_path):
    return tmp_path / "dataset"


@pytest.fixture
def stock(tmp_path, monkeypatch):
    """Reads a column of a folder with LeRobot itself."""
    datasets = pytest.importorskip("lerobot.datasets")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def read(root, column, **options):
        dataset = datasets.LeRobotDataset("a/b", root, **options)
        cells = [dataset[at][column] for at in reversed(range(len(dataset)))][::-1]
        return torch.stack(cells) if isinstance(cells[0], torch.Tensor) else cells

    return read


def filmed(cells, **options):
    columns = {"episode_index": np.arange(len(cells)) // 3, "frame_index": np.arange(len(cells)) % 3, CAMERA: cells}
    return open_table(columns, fps=10, **options)


def numbered(count=5, *size):
    return np.stack([numbered_frame(number, *size) for number in range(count)])


def stream_of(root):
    with av.open(next(root.rglob("*.mp4"))) as container:
        stream = container.streams.video[0]
        keyframes = [packet.is_keyframe for packet in container.demux(stream) if packet.size]
        return stream.codec_context.name.replace("libdav1d", "av1"), stream.codec_context.pix_fmt, keyframes


def stored_images(root):
    return [cell["bytes"] for cell in pq.read_table(root / "data")[CAMERA].to_pylist()]


def drifting(root):
    edit_data(root, lambda rows: with_column(rows, "timestamp", rows["timestamp"].to_numpy() * 1.3 + 0.02))
    return root


@pytest.mark.parametrize("episodes", [None, [1, 3, 4], [0, 2]])
@pytest.mark.parametrize("footage", FOOTAGE)
def test_videos_are_copied_without_loss(tmp_path, target, footage, episodes):
    root = write_folder(tmp_path / "source", lengths=LENGTHS, size=(64, 64), episodes_per_file=4, **FOOTAGE[footage])
    source = open_table(drifting(root), episodes=episodes)
    assert torch.equal(every(open_table(write_lerobot(source, target)), CAMERA), every(source, CAMERA))


@pytest.mark.parametrize("backend", ["pyav", "torchcodec"])
@pytest.mark.parametrize("footage", FOOTAGE)
def test_lerobot_reads_the_right_frames_of_a_copy(tmp_path, target, stock, footage, backend):
    options = {"lengths": LENGTHS, "size": (64, 64), "episodes_per_file": 4, "fps": 30000 / 1001}
    source = open_table(drifting(write_folder(tmp_path / "source", **options, **FOOTAGE[footage])), episodes=[1, 3, 4])
    pytest.importorskip("torchcodec.decoders" if backend == "torchcodec" else "av", exc_type=ImportError)
    theirs = stock(write_lerobot(source, target), CAMERA, video_backend=backend)
    assert shown_numbers(theirs) == [*range(5, 14), *range(21, 38)]


def test_one_file_an_episode_is_joined_packet_for_packet(tmp_path, target):
    def packets(root):
        files = sorted(root.rglob("*.mp4"))
        return [bytes(packet) for file in files for packet in av.open(file).demux() if packet.size], len(files)

    root = write_folder(tmp_path / "source", "v2.1", **FOOTAGE["h264"])
    assert packets(write_lerobot(open_table(root), target)) == (packets(root)[0], 1)


@pytest.mark.parametrize("footage", [name for name in FOOTAGE if name != "mpeg4"])
def test_ffmpeg_finds_the_same_video_in_our_mp4_as_in_its_own(tmp_path, monkeypatch, footage):
    def describe(root):
        with av.open(next(root.rglob("*.mp4"))) as container:
            stream = container.streams.video[0]
            packets = [(each.pts, each.dts, each.is_keyframe, bytes(each)) for each in container.demux() if each.size]
            codec = stream.codec_context
            return packets, stream.time_base, stream.frames, stream.average_rate, codec.extradata, codec.color_range

    options = {"lengths": (20, 9, 30, 11), "size": (64, 64), "episodes_per_file": 4, "fps": 30000 / 1001}
    source = open_table(write_folder(tmp_path / "source", **options, **FOOTAGE[footage]), episodes=[0, 2, 3])
    with monkeypatch.context() as patch:
        patch.setattr("robowin.writing.mp4.SAMPLE_ENTRIES", ())
        theirs = write_lerobot(source, tmp_path / "theirs")
    monkeypatch.delattr("robowin.writing.mp4.remux")
    monkeypatch.setattr("robowin.writing.mp4.COPIED_AT_ONCE", 100)
    assert describe(write_lerobot(source, tmp_path / "ours")) == describe(theirs)


def write_unlike_episodes(root):
    """Two episodes in one file. The keyframes of the second state other settings than the header does."""
    plain = {"crf": "10", "x264-params": "scenecut=0"}
    other = {"crf": "30", "x264-params": "scenecut=0:repeat-headers=1"}
    write_folder(root, lengths=(20, 20), gop=5, options=plain)
    first = write_video(root.with_name("a.mp4"), range(20), gop=5, options=plain)
    second = write_video(root.with_name("b.mp4"), range(20, 40), gop=5, options=other)
    return join(root / video_name("v3.0", 0), [first, second]), plain


def test_an_episode_with_its_own_settings_does_not_spoil_the_next(tmp_path, target):
    _, plain = write_unlike_episodes(tmp_path / "unlike")
    write_folder(tmp_path / "plain", lengths=[20], gop=5, options=plain)
    merged = open_table([tmp_path / "unlike", tmp_path / "plain"])
    played = np.concatenate([play(path) for path in sorted(write_lerobot(merged, target).rglob("*.mp4"))])
    assert np.array_equal(played, merged.open([CAMERA])[CAMERA].take(merged.episodes.rows()))


@pytest.mark.parametrize("first_frame", [0, 7])
def test_settings_that_only_an_episodes_first_keyframe_states_are_not_lost(tmp_path, target, first_frame):
    video, _ = write_unlike_episodes(tmp_path / "unlike")
    blank_parameter_sets(video, slice(-3, None))
    dataset = WindowDataset(open_table(tmp_path / "unlike", episodes=[1]))
    with pytest.warns(UserWarning, match="changes its settings"):
        write_lerobot(dataset.filter_anchors(skip_first=first_frame), target)
    assert shown_numbers(every(open_table(target), CAMERA)) == [*range(20 + first_frame, 40)]


def test_open_groups_are_copied_with_a_warning(tmp_path, target):
    root = write_folder(tmp_path / "source", lengths=[20], **FOOTAGE["h264 open"])
    with pytest.warns(UserWarning, match="reads more slowly"):
        write_lerobot(open_table(root), target)


def test_videos_in_different_codecs_stay_in_different_files(tmp_path, target):
    root = write_folder(tmp_path / "source", "v2.1")
    write_video(root / video_name("v2.1", 1), range(5, 12), codec="mpeg4")
    source = open_table(root)
    assert torch.equal(every(open_table(write_lerobot(source, target)), CAMERA), every(source, CAMERA))


def test_rows_that_skip_frames_are_encoded_again_with_a_warning(tmp_path, target):
    root = write_folder(tmp_path / "source", "v2.1", lengths=[4])
    write_video(root / video_name("v2.1", 0), range(8), fps=20)
    with pytest.warns(UserWarning, match="encoded again"):
        assert shown_numbers(every(open_table(write_lerobot(open_table(root), target)), CAMERA)) == [0, 2, 4, 6]


def test_raw_frames_are_encoded_as_lerobot_does(target):
    write_lerobot(filmed(numbered(5, 64, 64)), target)
    assert stream_of(target) == ("av1", "yuv420p", [True, False, True, True, False])
    assert shown_numbers(every(open_table(target), CAMERA)) == list(range(5))


@pytest.mark.parametrize("codec", ["av1", "h264", "hevc"])
def test_colours_survive_each_codec(target, codec):
    colours = np.array([(255, 0, 0), (0, 200, 0), (20, 40, 250), (255, 255, 255), (0, 0, 0)], np.uint8)
    source = filmed(np.tile(colours[:, None, None], (1, 64, 1280, 1)))
    written = open_table(write_lerobot(source, target, encoding=Encoding(codec, crf=10)))
    assert stream_of(target)[0] == codec
    assert np.abs(every(written, CAMERA, return_uint8=True)[:, :, 9, 9].numpy() - colours.astype(int)).max() <= 3


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (16, 16), (33, 47), (65, 84), (8, 200)])
def test_odd_and_tiny_sizes(target, size):
    greys = np.array([20, 90, 160, 230], np.uint8)
    source = filmed(np.tile(greys[:, None, None, None], (1, *size, 3)), cameras=[CAMERA])
    pixels = every(open_table(write_lerobot(source, target)), CAMERA, return_uint8=True).numpy()
    assert pixels.shape == (4, 3, *size)
    assert np.abs(pixels - greys[:, None, None, None].astype(int)).max() <= 4


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's mallopt")
def test_h264_does_not_depend_on_what_memory_held_before(tmp_path):
    fill_new_memory = partial(ctypes.CDLL(None).mallopt, -6)  # M_PERTURB
    videos = set()
    try:
        for byte in (0x01, 0x55, 0x80, 0xFF):
            fill_new_memory(byte)
            root = write_lerobot(filmed(numbered(6, 224, 224)), tmp_path / str(byte), encoding=Encoding("h264"))
            videos.add(next(root.rglob("*.mp4")).read_bytes())
    finally:
        fill_new_memory(0)
    assert len(videos) == 1


def test_a_rate_past_the_limit_of_av1(target):
    write_lerobot(filmed(numbered(5, 64, 64)), target, fps=500)
    assert shown_numbers(every(open_table(target), CAMERA)) == list(range(5))


def test_an_encoding_applies_to_videos_too(tmp_path, target):
    source = open_table(write_folder(tmp_path / "source", lengths=[7], size=(64, 64), gop=250))
    write_lerobot(source, target, encoding=Encoding("hevc", keyframe_every=1))
    assert stream_of(target) == ("hevc", "yuv420p", [True] * 7)


@pytest.mark.parametrize("settings", [{"codec": "gif"}, {"keyframe_every": 0}, {"codec": "h264", "crf": 60}])
def test_bad_encodings_are_refused(settings):
    with pytest.raises(ValueError, match=list(settings)[-1]):
        Encoding(**settings)


def test_images_keep_their_bytes_unless_video_is_asked_for(tmp_path):
    jpegs = [encode_frame(frame, "JPEG") for frame in numbered()]
    source = filmed(jpegs, cameras=[CAMERA])
    assert stored_images(write_lerobot(source, tmp_path / "images")) == jpegs
    assert stream_of(write_lerobot(source, tmp_path / "video", cameras="video"))[0] == "h264"


def test_frames_can_be_stored_losslessly(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (4, 9, 7, 3), np.uint8)
    for name, source in (("raw", filmed(noise)), ("video", open_table(write_folder(tmp_path / "source")))):
        written = open_table(write_lerobot(source, tmp_path / name, cameras="image"))
        assert torch.equal(every(written, CAMERA), every(source, CAMERA))


def test_images_are_stored_as_the_table_shows_them(tmp_path):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["action"] = np.zeros((2, 1))
        file["observations/images/top"] = np.frombuffer(2 * encode_frame(numbered_frame(5), "JPEG"), np.uint8).reshape(
            2, -1
        )
    palette = io.BytesIO()
    Image.fromarray(numbered_frame(5)).quantize().save(palette, "PNG")
    sources = {
        "swapped": (open_table(tmp_path / "episode_0.hdf5", fps=10), "observations/images/top"),
        "resized": (filmed([encode_frame(numbered_frame(5))], cameras=[CAMERA], image_size=(12, 16)), CAMERA),
        "palette": (filmed([palette.getvalue()], cameras=[CAMERA]), CAMERA),
    }
    for name, (source, camera) in sources.items():
        stored = Image.open(io.BytesIO(stored_images(write_lerobot(source, tmp_path / name))[0]))
        assert np.array_equal(stored, every(source, camera, return_uint8=True)[0].permute(1, 2, 0)), name


def test_a_resized_video_is_encoded_at_its_new_size(tmp_path, target):
    source = open_table(write_folder(tmp_path / "source"), image_size=(24, 32))
    pixels = every(open_table(write_lerobot(source, target)), CAMERA)
    assert (pixels.shape[1:], shown_numbers(pixels)) == ((3, 24, 32), list(range(16)))


def test_raw_depth_is_stored_exactly(tmp_path, target):
    depths = np.random.default_rng(0).integers(0, 60_000, (3, 8, 12), np.uint16)
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["action"] = np.zeros((3, 1))
        file["observations/depth_images/top"] = depths
    dataset = LeRobotDataset(write_lerobot(open_table(tmp_path / "episode_0.hdf5"), target, fps=10))
    (camera,) = dataset.meta.depth_keys
    assert np.array_equal(dataset.get_batch([0, 1, 2])[camera][:, 0], depths)


@pytest.mark.parametrize("options", [{}, {"cameras": "image"}, {"encoding": Encoding()}])
def test_lerobots_own_depth_and_numbers_read_the_same_afterwards(tmp_path, target, stock, options):
    from lerobot.datasets import LeRobotDataset as Recorder

    depth = {"shape": (64, 64, 1), "names": ["height", "width", "channels"], "info": {"is_depth_map": True}}
    features = {name: {**depth, "dtype": name.split("_")[0]} for name in ("video_mm", "image_mm", "image_m")}
    features["colour"] = {"dtype": "image", "shape": (64, 64, 3), "names": depth["names"]}
    features["pose"] = {"dtype": "float32", "shape": (2, 3), "names": None}
    features["note"] = {"dtype": "string", "shape": (1,), "names": None}
    recorder = Recorder.create("a/b", 10, features, root=tmp_path / "source")
    random = np.random.default_rng(0)
    for step in range(6):
        frame = dict.fromkeys(["video_mm", "image_mm"], random.integers(0, 9000, (64, 64, 1), np.uint16))
        frame |= {"image_m": random.random((64, 64, 1), np.float32), "pose": random.random((2, 3), np.float32)}
        frame["colour"] = np.zeros((64, 64, 3), np.uint8)
        recorder.add_frame(frame | {"note": f"né {step}", "task": f"task {step % 2}"})
    recorder.save_episode(parallel_encoding=False)
    recorder.finalize()
    write_lerobot(open_table(tmp_path / "source"), target, **options)
    before, after = (Recorder("a/b", root) for root in (tmp_path / "source", target))
    for old, new in zip(before[:], after[:], strict=True):
        assert old.keys() == new.keys()
        assert all(np.array_equal(old[name], new[name]) for name in old)
    assert after.meta.stats["image_m"]["max"] == pytest.approx(before.meta.stats["image_m"]["max"])
    assert after.meta.stats["video_mm"]["mean"] == pytest.approx(before.meta.stats["video_mm"]["mean"], rel=0.01)


def test_language_columns_carry_over(tmp_path, target, stock):
    said = [{"role": "user", "content": "été", "style": None, "camera": None, "tool_calls": ['{"say": 1}']}]
    root = write_folder(tmp_path / "source", lengths=[2], camera=None)
    kind = pa.list_(pa.struct(dict.fromkeys(said[0], pa.string()) | {"tool_calls": pa.list_(pa.string())}))
    edit_data(root, lambda rows: with_column(rows, "language_events", pa.array([said, []], kind)))
    with edited_info(root) as info:
        info["features"]["language_events"] = {"dtype": "language", "shape": [1], "names": None}
    write_lerobot(open_table(root), target)
    assert (
        stock(target, "language_events")
        == stock(root, "language_events")
        == [[said[0] | {"tool_calls": [{"say": 1}]}], []]
    )


@pytest.mark.slow
def test_lerobot_trains_on_what_we_write(tmp_path, target):
    pytest.importorskip("accelerate")
    pytest.importorskip("lerobot")
    settings = f"""dataset.repo_id=x/y dataset.root={simulate(target, 2)} policy.type=act policy.device=cpu
        policy.push_to_hub=false policy.pretrained_backbone_weights=null policy.chunk_size=4 policy.n_action_steps=4
        policy.dim_model=32 policy.n_heads=2 policy.dim_feedforward=64 policy.n_encoder_layers=1
        policy.n_vae_encoder_layers=1 steps=2 batch_size=2 log_freq=1 num_workers=0 save_checkpoint=false
        trackio.enable=false output_dir={tmp_path / "run"}"""
    command = [sys.executable, "-m", "lerobot.scripts.lerobot_train", *(f"--{each}" for each in settings.split())]
    environment = os.environ | {"HF_DATASETS_CACHE": str(tmp_path / "cache")}
    finished = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert finished.returncode == 0, finished.stderr
    assert "step:2" in finished.stdout + finished.stderr
