import pickle

import numpy as np
import pytest
import torch

from robowin import ColumnStats, Normalize, Statistics

MODES = ["mean_std", "min_max", "quantiles"]


def measured(values):
    values = np.asarray(values, np.float64)
    q01, q99 = np.quantile(values, [0.01, 0.99], axis=0)
    moments = {name: getattr(values, name)(axis=0) for name in ("mean", "std", "min", "max")}
    return Statistics(x=ColumnStats(len(values), q01=q01, q99=q99, **moments))


def normalized(values, mode, at):
    return Normalize(measured(values), {"x": mode})({"x": torch.tensor(at, dtype=torch.float32)})["x"].tolist()


@pytest.fixture
def values():
    return np.random.default_rng(0).normal([10_000, -3, 0], [0.05, 2, 1e-7], (240, 3)).astype(np.float32)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_each_mode_matches_numpy_and_inverts(values, mode, needs_grad):
    stats = measured(values)
    x = stats["x"]
    expected = {
        "mean_std": (values - x.mean) / x.std,
        "min_max": 2 * (values - x.min) / (x.max - x.min) - 1,
        "quantiles": 2 * (values - x.q01) / (x.q99 - x.q01) - 1,
    }[mode]
    normalize = Normalize(stats, {"x": mode})
    batch = {"x": torch.tensor(values.reshape(24, 10, 3), requires_grad=needs_grad), "task": ["lift"] * 24}
    result = normalize(batch)
    assert (result["x"].dtype, result["x"].requires_grad) == (torch.float32, needs_grad)
    assert result["task"] == batch["task"]
    np.testing.assert_allclose(result["x"].detach().reshape(-1, 3), expected, atol=1e-5)
    np.testing.assert_array_equal(batch["x"].detach().reshape(-1, 3), values)
    assert torch.equal(normalize({"x": batch["x"][3]})["x"], result["x"][3])
    assert (np.abs(normalize.inverse(result)["x"].detach().numpy().reshape(-1, 3) - values) < 1e-5 * x.std).all()


@pytest.mark.parametrize("mode", MODES)
def test_a_constant_dimension_is_only_centred(mode):
    wobble = np.nextafter(np.float32(1000), np.float32(2000))
    frames = [[0, 1.5, 1000, 1e-17], [0, 1.5, wobble, -1e-17]] * 50
    assert normalized(frames, mode, [0.01, 1.51, 1000.25, 0.01]) == pytest.approx([0.01, 0.01, 0.25, 0.01], abs=1e-4)


def test_a_constant_is_known_by_its_range_when_its_std_is_rounding_error():
    stats = {"x": {"mean": [2.0, 0], "std": [7e-4, 1], "min": [2.0, -1], "max": [2.0, 1]}}
    assert Normalize(stats, {"x": "mean_std"})({"x": torch.tensor([2.5, 0])})["x"].tolist() == [0.5, 0]


def test_a_rarely_used_gripper_is_scaled_by_its_extremes():
    assert normalized([0] * 999 + [255], "quantiles", [0, 255]) == [-1, 1]
    from_histogram = {"x": {"min": [0], "max": [1], "q01": [-1e-10], "q99": [1.98e-4]}}
    assert Normalize(from_histogram, {"x": "quantiles"})({"x": torch.tensor([0, 1])})["x"].tolist() == [-1, 1]


def test_quantiles_ignore_an_outlier():
    assert normalized([*np.linspace(0, 1, 1000), 1e9], "quantiles", 0.99) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [(torch.int64, torch.float32), (torch.bool, torch.float32)]
    + [(kept, kept) for kept in (torch.float64, torch.float16, torch.bfloat16)],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_dtypes_and_devices(given, dtype, device):
    normalize = Normalize(measured([[0, 0], [4, 2]]), {"x": "min_max"})
    result = normalize({"x": torch.ones(2, dtype=given, device=device)})["x"]
    assert (result.dtype, result.device.type) == (dtype, device)
    assert device == "meta" or result.tolist() == [-0.5, 0]


def test_arrays_stay_arrays_and_scalars_keep_their_shape():
    normalize = Normalize({"x": {"mean": np.array([1.0]), "std": np.array([2.0])}}, {"x": "mean_std"})
    result = normalize({"x": np.array([3, 5], np.float32)})["x"]
    assert (type(result), result.dtype, result.tolist()) == (np.ndarray, np.float32, [1, 2])
    assert normalize({"x": torch.tensor(3.0)})["x"].tolist() == 1
    assert normalize({"x": torch.zeros(0, 4)})["x"].shape == (0, 4)


def test_pictures_are_scaled_by_channel_whether_bytes_or_floats():
    mean = np.reshape([0.2, 0.4, 0.6], (3, 1, 1))
    std = np.full((3, 1, 1), 0.5)
    normalize = Normalize({"top": {"mean": mean, "std": std}}, {"top": "mean_std"})
    pictures = torch.randint(256, (2, 4, 3, 5, 6), dtype=torch.uint8, generator=torch.Generator())
    for given in (pictures, pictures / 255):
        np.testing.assert_allclose(normalize({"top": given})["top"], (pictures.numpy() / 255 - mean) / std, atol=1e-6)
    with pytest.raises(ValueError, match=r"'top' has shape \[5, 6, 3\]"):
        normalize({"top": torch.zeros(5, 6, 3)})


def test_it_pickles_and_goes_into_a_weights_only_checkpoint(values, tmp_path):
    normalize = Normalize(measured(values), {"x": "quantiles"})
    torch.save({"normalize": normalize.state_dict()}, tmp_path / "policy.pt")
    restored = Normalize.from_state_dict(torch.load(tmp_path / "policy.pt", weights_only=True)["normalize"])
    for copy in (restored, pickle.loads(pickle.dumps(normalize))):
        np.testing.assert_array_equal(copy({"x": values})["x"], normalize({"x": values})["x"])


def test_only_the_inverse_takes_a_part_of_the_keys():
    unit = {"mean": [1, 1], "std": [2, 2]}
    normalize = Normalize({"state": unit, "action": unit}, {"state": "mean_std", "action": "mean_std"})
    assert normalize.inverse({"action": torch.ones(2)})["action"].tolist() == [3, 3]
    with pytest.raises(KeyError, match=r"needs 'state'.*\['action'\]"):
        normalize({"action": torch.ones(2)})
    with pytest.raises(KeyError, match="actions"):
        normalize.inverse({"actions": torch.ones(2)})


@pytest.mark.parametrize(("width", "shape"), [(3, (4, 2)), (3, (4, 1)), (1, (4, 3)), (3, ())])
def test_a_wrong_width_is_refused(width, shape):
    with pytest.raises(ValueError, match=rf"'x' has shape.*\[\.\.\., {width}\]"):
        Normalize(measured(np.eye(3)[:, :width]), {"x": "mean_std"})({"x": torch.zeros(shape)})


@pytest.mark.parametrize(
    ("stats", "modes", "message"),
    [
        ({"mean": [0], "std": [-1]}, {"x": "mean_std"}, "'x'.*std is negative"),
        ({"mean": [np.nan], "std": [1]}, {"x": "mean_std"}, "'x'.*mean is not finite"),
        ({"min": [0], "max": [np.inf]}, {"x": "min_max"}, "max is not finite"),
        ({"min": [1], "max": [0]}, {"x": "min_max"}, "min 1.0 lies above max"),
        ({"mean": [0], "std": [1]}, {"x": "quantiles"}, "there is no q01"),
        ({"mean": [0], "std": [1]}, {"x": "zscore"}, "zscore.*mean_std"),
        ({"mean": [0], "std": [1]}, {"y": "mean_std"}, "no statistics for 'y'"),
    ],
)
def test_unfit_statistics_are_refused(stats, modes, message):
    with pytest.raises(ValueError, match=message):
        Normalize({"x": stats}, modes)


def test_a_gripper_that_jitters_while_closed_is_scaled_by_its_extremes_too():
    closed = np.random.default_rng(0).normal(0, 1e-3, 5000)
    frames = np.column_stack([np.linspace(0, 1, 5000), np.where(np.arange(5000) < 20, 1, closed)])
    with pytest.warns(UserWarning, match=r"dimensions \[1\]"):
        assert normalized(frames, "quantiles", [0.99, 1]) == pytest.approx([1, 1])


def test_only_normalizes_a_state_without_an_action():
    unit = {"mean": [1, 1], "std": [2, 2]}
    normalize = Normalize({"state": unit, "action": unit}, {"state": "mean_std", "action": "mean_std"})
    assert normalize.only("state")({"state": torch.zeros(2)})["state"].tolist() == [-0.5, -0.5]
    with pytest.raises(KeyError, match="qpos"):
        normalize.only("qpos")


@pytest.mark.parametrize("form", [np.array, torch.tensor])
def test_large_integers_keep_their_digits(form):
    times = [1_700_000_000_000 + step for step in range(3)]
    assert Normalize(measured(times), {"x": "min_max"})({"x": form(times)})["x"].tolist() == [-1, 0, 1]


def test_a_missing_key_points_to_only():
    normalize = Normalize({key: {"mean": [1.0], "std": [2.0]} for key in "abc"}, dict.fromkeys("abc", "mean_std"))
    sample = dict.fromkeys("ab", torch.tensor([5.0]))
    with pytest.raises(KeyError, match=r"\.only\(\['a', 'b'\]\)"):
        normalize(sample)
    assert normalize.only(["a", "b"])(sample) == normalize.only("a", "b")(sample) == {"a": 2, "b": 2}
