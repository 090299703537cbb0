import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

import robowin
from robowin import DatasetError, WindowDataset, compute_stats, open_table
from robowin.datasets.mixture import Mixture, MixturePart
from robowin.media.camera import Camera
from robowin.stats import compute
from tests.support import oracle
from tests.support.lerobot_folders import ACTION, CAMERA, STATE, write_folder
from tests.support.video_files import encode_frame

LENGTHS = (5, 9, 3, 7)
HORIZON = 4


def frames(lengths=LENGTHS, width=4, seed=0):
    generator, total = np.random.default_rng(seed), sum(lengths)
    return {
        "episode_index": np.repeat(np.arange(len(lengths)) * 10, lengths),
        "frame_index": np.concatenate([np.arange(length) for length in lengths]),
        "state": generator.normal(size=(total, width)).astype(np.float32),
        "action": generator.normal(size=(total, width)).astype(np.float32),
        "reward": generator.random(total),
        "top": generator.integers(256, size=(total, 6, 8, 3), dtype=np.uint8),
    }


def chunks(columns, name, minus=None, lengths=LENGTHS):
    """The steps of every window that are not padding, less the anchor's value of `minus`."""
    found = []
    for rows in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]):
        for position, anchor in enumerate(rows):
            window, is_pad = oracle.window(rows.tolist(), position, range(HORIZON))
            found.append(columns[name][window][~np.array(is_pad)] - (columns[minus][anchor] if minus else 0))
    return np.concatenate(found)


def windows(columns, /, **options):
    offsets = dict.fromkeys(["action", "reward"], range(HORIZON))
    return WindowDataset(open_table(columns), frame_offsets=offsets, boundary="pad", **options)


def assert_measures(stats, values, ddof=0):
    values = np.asarray(values, np.float64)
    expected = {name: getattr(values, name)(axis=0) for name in ("min", "max", "mean")}
    expected |= {"std": values.std(axis=0, ddof=ddof)}
    expected |= {name: np.quantile(values, float(name[1:]) / 100, axis=0) for name in stats if name[0] == "q"}
    for name, value in expected.items():
        assert (stats[name].shape, stats[name].dtype) == (value.shape, value.dtype)
        np.testing.assert_allclose(stats[name], value, rtol=1e-9, atol=1e-12, err_msg=name)


@pytest.fixture
def no_decoding(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("a camera was read")

    return lambda: monkeypatch.setattr(Camera, "take", refuse)


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
    st.sampled_from([(), (1,), (5,), (2, 3)]),
    st.sampled_from([np.float32, np.float64, np.int64, np.uint8, bool]),
    st.floats(0, 1).map(lambda share: round(share, 4)),
)
def test_a_table_is_measured_as_numpy_does(lengths, shape, dtype, share):
    values = (np.random.default_rng(0).integers(9, size=(sum(lengths), *shape)) * 1.3).astype(dtype)
    stats = compute_stats(open_table(frames(lengths) | {"x": values}), columns="x", quantiles=[share])["x"]
    assert stats.count == sum(lengths)
    assert_measures(stats, values)
    np.testing.assert_array_equal(stats.quantile(share), np.quantile(values.astype(float), share, axis=0))


def test_large_values_with_a_small_spread_in_many_spilled_pieces(monkeypatch):
    monkeypatch.setattr(compute, "MAX_HELD_BYTES", 1000)
    monkeypatch.setattr(compute, "SORTED_AT_ONCE", 10_000)
    monkeypatch.setattr(compute, "VALUES_AT_ONCE", 999)
    values = np.random.default_rng(0).normal([10_000, 0.1, -5], [0.05, 0, 1], (5000, 3)).astype(np.float32)
    table = open_table(frames([5000]) | {"x": values})
    for ddof in (0, 1):
        stats = compute_stats(table, columns=["x"], ddof=ddof)["x"]
        assert_measures(stats, values, ddof)
        assert stats.std[1] == 0


def test_a_split_counts_only_its_own_episodes(no_decoding):
    no_decoding()
    columns = frames()
    train, _ = open_table(columns).split(0.5, seed=0)
    stats = compute_stats(train)
    assert set(stats) == set(columns) - {"top"}
    assert list(stats["action"]) == ["min", "max", "mean", "std", "q01", "q10", "q50", "q90", "q99"]
    assert_measures(stats["action"], columns["action"][np.isin(columns["episode_index"], train.episodes.ids)])


def test_a_named_camera_is_measured_by_channel_on_a_seeded_sample(monkeypatch):
    columns = frames()
    table = open_table(columns)
    pixels = (columns["top"] / np.float32(255)).reshape(-1, 3, 1, 1)
    for source in (table, windows(columns), windows(columns, return_uint8=True)):
        stats = compute_stats(source, columns=["top"])["top"]
        assert_measures(stats, pixels)
        assert stats.count == len(table)
    monkeypatch.setattr(compute, "MAX_PIXELS", 200)
    first, again, other = (compute_stats(table, columns="top", camera_samples=5, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert first["top"].count == 5
    np.testing.assert_allclose(first["top"].mean, pixels.mean(axis=0), atol=0.08)


def test_windows_are_measured_without_their_padding(no_decoding):
    no_decoding()
    columns = frames()
    by_size = WindowDataset(open_table(columns), window_size=HORIZON, anchor_columns=["state"], tail="pad")
    for dataset in (windows(columns, pad_values={"reward": np.nan}), by_size):
        stats = compute_stats(dataset)
        assert not [key for key in stats if "is_pad" in key or key == "top"]
        assert stats["action"].count == len(chunks(columns, "action"))
        assert_measures(stats["action"], chunks(columns, "action"))
        assert_measures(stats["reward"], chunks(columns, "reward"))
        assert_measures(stats["state"], columns["state"])


def test_a_renamed_window_of_scalars_keeps_its_padding():
    columns, rename = frames(), robowin.Rename({"reward": "gain"})
    dataset = WindowDataset(open_table(columns), window_size=HORIZON, tail="pad", adapter=rename)
    assert_measures(compute_stats(dataset)["gain"], chunks(columns, "reward"))


def test_a_cameras_own_column_transform_is_not_run(no_decoding):
    no_decoding()
    columns = frames()
    transforms = {"top": lambda cells: pytest.fail("it ran"), "state": lambda cells: -torch.tensor(cells)}
    assert_measures(compute_stats(windows(columns, column_transforms=transforms))["state"], -columns["state"])


def own_adapter(sample):
    return {"target": sample["action"] - sample["state"], "now": sample["state"][0], "seen": sample["top"] * 2}


OUR_ADAPTER = robowin.Compose(
    [
        robowin.RandomCrop((4, 4), cameras="top"),
        robowin.Normalize({"top": {"mean": [[[0.5]]] * 3, "std": [[[0.2]]] * 3}}, {"top": "mean_std"}),
        robowin.DropTime("state"),
        robowin.RelativeActions(state="state"),
        robowin.Rename({"action": "target", "state": "now"}),
    ]
)


@pytest.mark.parametrize("adapter", [OUR_ADAPTER, own_adapter], ids=["ours", "own"])
def test_relative_chunks_are_measured_as_the_model_sees_them(adapter, no_decoding):
    no_decoding()
    columns = frames()
    stats = compute_stats(windows(columns, adapter=adapter))
    assert_measures(stats["target"], chunks(columns, "action", minus="state"))
    assert_measures(stats["now"], columns["state"])
    assert "seen" not in stats


def test_what_an_adapter_makes_of_pixels_comes_from_real_pixels():
    columns = frames()
    sums = columns["top"].sum(axis=(1, 2, 3))
    traced = windows(columns, return_uint8=True, adapter=lambda sample: {"sum": sample["top"].sum()})
    assert_measures(compute_stats(traced, columns="sum")["sum"], sums)
    opaque = windows(columns, return_uint8=True, adapter=lambda sample: {"sum": sample["top"].numpy().sum()})
    with pytest.warns(UserWarning, match="has to decode"):
        assert_measures(compute_stats(opaque)["sum"], sums)


def test_a_number_taken_from_a_pictures_size_comes_from_the_real_size():
    columns = frames()
    scaled = windows(columns, adapter=lambda sample: {"x": sample["state"][0] * sample["top"].shape[-1]})
    with pytest.warns(UserWarning, match="picture's size"):
        assert_measures(compute_stats(scaled)["x"], columns["state"] * 8)


def test_noise_in_an_adapter_decodes_nothing(no_decoding):
    no_decoding()
    noisy = windows(frames(), adapter=lambda sample: sample | {"state": sample["state"] * torch.randint(2, ())})
    for _ in range(20):
        assert compute_stats(noisy)["state"].count == sum(LENGTHS)


def test_padding_that_cannot_be_told_is_refused():
    offsets = {"state": [-1, 0], "action": [0, 1]}
    dataset = WindowDataset(
        open_table(frames()), frame_offsets=offsets, boundary="pad", adapter=lambda sample: {"x": sample["action"]}
    )
    with pytest.raises(ValueError, match="x_is_pad"):
        compute_stats(dataset)


def test_a_window_that_is_cut_without_its_mask_is_refused():
    columns = frames()

    def cut(*keys):
        return windows(columns, adapter=lambda sample: sample | {key: sample[key][1:] for key in keys})

    with pytest.raises(ValueError, match=r"changed its length.*action_is_pad"):
        compute_stats(cut("action"))
    count = compute_stats(cut("action", "action_is_pad"))["action"].count
    assert count == len(chunks(columns, "action")) - sum(LENGTHS)


class Negated(WindowDataset):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"action": -sample["action"]}


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Mixture([dataset])], ids=["alone", "mixed"])
def test_a_subclass_is_measured_by_the_samples_that_it_gives(wrap):
    columns = frames()
    options = {"table": open_table(columns), "frame_offsets": {"action": range(HORIZON)}, "boundary": "pad"}
    expected = -chunks(columns, "action")
    assert_measures(compute_stats(wrap(Negated(**options, columns=["action"])))["action"], expected)
    with pytest.warns(UserWarning, match="has to decode.*Negated"):
        assert_measures(compute_stats(wrap(Negated(**options)))["action"], expected)


def test_a_lerobot_dataset_is_measured_without_its_video(tmp_path, no_decoding):
    root = write_folder(tmp_path, lengths=LENGTHS)
    dataset = robowin.LeRobotDataset(root, frame_offsets={ACTION: range(HORIZON)}, image_transforms=v2.Resize((8, 8)))
    assert compute_stats(dataset, columns=[CAMERA])[CAMERA].mean.shape == (3, 1, 1)
    no_decoding()
    stats, numbers = compute_stats(dataset), np.arange(sum(LENGTHS))
    assert_measures(stats[ACTION], chunks({ACTION: np.stack([numbers + 0.5, -numbers], 1)}, ACTION))
    assert_measures(stats["index"], numbers)
    stored = json.loads((root / "meta/stats.json").read_bytes())
    assert stats.to_lerobot()[STATE]["std"] == pytest.approx(stored[STATE]["std"])


def test_a_mixture_leaves_out_padded_widths_and_absent_keys(no_decoding):
    wide, narrow = frames(width=3), frames(width=2, seed=1)
    second = MixturePart(windows(narrow, columns=["action", "reward"]))
    mixture = Mixture([windows(wide), second])
    no_decoding()
    stats = compute_stats(mixture)
    both = np.concatenate([chunks(wide, "action")[:, :2], chunks(narrow, "action")])
    assert_measures({name: value[:2] for name, value in stats["action"].items()}, both)
    assert_measures({name: value[2:] for name, value in stats["action"].items()}, chunks(wide, "action")[:, 2:])
    assert_measures(stats["state"], wide["state"])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("source", [open_table, windows, lambda columns: Mixture([windows(columns)])])
def test_a_value_that_is_not_finite_is_placed(bad, source):
    columns = frames()
    columns["action"][5 + 6, 2] = bad
    with pytest.raises(DatasetError, match=f"'action' is {bad} in dimension 2 at episode 10, frame 6"):
        compute_stats(source(columns))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["acton"]}, r"acton.*Choose from.*'action'"),
        ({"quantiles": [99]}, "from 0 to 1"),
        ({"ddof": 24}, "too few for ddof=24"),
        ({"camera_samples": 0}, "camera_samples"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        compute_stats(open_table(frames()), **options)


def test_ragged_lists_are_passed_over_and_null_cells_refused():
    keys = {"episode_index": [3, 3], "frame_index": [0, 1]}
    ragged = open_table(pa.table(keys | {"contacts": [[1.0], [1.0, 2.0]]}))
    assert list(compute_stats(ragged)) == list(keys)
    with pytest.raises(ValueError, match=r"contacts.*one shape"):
        compute_stats(ragged, columns="contacts")
    with pytest.raises(DatasetError, match="episode 3, frame 1"):
        compute_stats(open_table(pa.table(keys | {"force": [1.0, None]})))


def test_other_sources_are_refused():
    with pytest.raises(TypeError, match="open_table"):
        compute_stats({"action": torch.zeros(3)})
    with pytest.raises(ValueError, match="nothing to measure"):
        compute_stats(open_table(frames()).select([]))


def test_naming_a_plain_binary_column_measures_it_as_a_camera():
    pictures = [encode_frame(np.full((4, 6, 3), 51, np.uint8))] * sum(LENGTHS)
    stats = compute_stats(open_table(frames() | {"image": pictures}), columns=["image"])
    assert stats["image"].mean.ravel() == pytest.approx([0.2] * 3)


def test_a_transformed_window_of_scalars_follows_the_shared_mask():
    windows = {"table": open_table(frames()), "columns": ["reward"], "window_size": HORIZON, "tail": "pad"}
    transformed = WindowDataset(**windows, column_transforms={"reward": np.array})
    assert compute_stats(transformed) == compute_stats(WindowDataset(**windows))
