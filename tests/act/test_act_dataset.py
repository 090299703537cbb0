import pickle
import threading

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import default_collate

import robowin
from robowin import ActDataset, compute_act_stats, compute_stats, open_table
from robowin.datasets import reader
from robowin.media.camera import Camera
from tests.support.frame_tables import frames
from tests.support.lerobot_folders import ACTION, CAMERA, STATE, write_folder
from tests.support.video_files import encode_frame, numbered_frame, shown_numbers

# Episode 4 has three frames, and episode 7 has two.
COLUMNS = {
    "episode_index": np.array([4, 4, 4, 7, 7]),
    "frame_index": np.array([0, 1, 2, 0, 1]),
    "arm": np.array([[1.0, 2], [3, 4], [5, 6], [7, 8], [9, 10]]),
    "grip": np.array([0, 1, 0, 1, 1]),
    "move": np.array([[10], [20], [30], [40], [50]], np.float32),
    "wrist": np.stack([numbered_frame(100 + number) for number in range(5)]),
    "top": np.stack([numbered_frame(number) for number in range(5)]),
}
JOINTS = {"state": ["arm", "grip"], "action": ["move", "grip"]}
STATS = {
    "arm": {"mean": [1, 2], "std": [2, 2]},
    "grip": {"mean": [0.5], "std": [0.5]},
    "move": {"mean": [20], "std": [10]},
}


def act(columns=COLUMNS, **options):
    return ActDataset(open_table(columns), **JOINTS | {"horizon": 3, "stats": STATS} | options)


def test_a_sample_by_hand():
    sample = act()[1]
    assert list(sample) == ["sample_id", "episode_id", "frame_index", "qpos", "action", "is_pad", "images"]
    assert (sample["sample_id"], sample["episode_id"], sample["frame_index"]) == ("4#1", 4, 1)
    assert sample["qpos"].tolist() == [1, 1, 1]
    assert sample["action"].tolist() == [[0, 1], [1, -1], [1, -1]]
    assert sample["is_pad"].tolist() == [False, False, True]
    assert (sample["images"].shape, shown_numbers(sample["images"])) == ((2, 3, 32, 48), [1, 101])
    assert {sample[key].dtype for key in ("qpos", "action", "images")} == {torch.float32}


def test_zero_padding_comes_before_normalization():
    assert act(zero_padding=True)[4]["action"].tolist() == [[3, 1], [-2, -1], [-2, -1]]


def test_a_real_robots_actions_start_a_frame_earlier_except_at_the_first():
    batch = act(real_robot=True, stats=None, zero_padding=True).get_batch(range(5))
    assert batch["action"][..., 0].tolist() == [[10, 20, 30], [10, 20, 30], [20, 30, 0], [40, 50, 0], [40, 50, 0]]
    assert torch.equal(batch["is_pad"], batch["action"][..., 0] == 0)
    assert batch["qpos"][:, 0].tolist() == [1, 3, 5, 7, 9]


def test_the_originals_statistics_are_the_samples_with_a_floor():
    columns = COLUMNS | {"grip": np.ones(5)}
    stats = compute_act_stats(open_table(columns), **JOINTS)
    arrays = stats.to_act()
    assert arrays["qpos_mean"].tolist() == [5, 6, 1]
    assert arrays["action_std"].tolist() == pytest.approx([250**0.5, 0.01])
    for given in (stats, arrays):
        sample = act(columns, stats=given, zero_padding=True)[4]
        assert sample["action"][1].tolist() == pytest.approx([-30 / 250**0.5, -100])


def test_its_normalizer_turns_a_policys_output_back():
    dataset = act(stats=compute_stats(open_table(COLUMNS)), mode="min_max")
    assert dataset[0]["action"].tolist() == [[-1, -1], [-0.5, 1], [0, -1]]
    assert dataset.normalize.inverse({"action": torch.ones(1, 2)})["action"].tolist() == [[50, 1]]


@pytest.mark.parametrize("cameras", [["wrist", "top"], ["top"], []])
def test_all_forms_hold_the_same_values_by_batch_or_by_sample(cameras):
    indices, options = [4, 0, 4], {"cameras": cameras, "return_uint8": True}
    plain = act(**options).get_batch(indices)
    assert list(map(shown_numbers, plain["images"][0])) == [4 + 100 * (name == "wrist") for name in cameras]
    as_tuple = pickle.loads(pickle.dumps(act(form="tuple", **options)))
    expected = [plain[key] for key in ("images", "qpos", "action", "is_pad")]
    torch.testing.assert_close(list(as_tuple.get_batch(indices)), expected)
    torch.testing.assert_close(list(default_collate([as_tuple[index] for index in indices])), expected)
    features = act(form="lerobot", **options).get_batch(indices)
    pictures = [features[f"observation.images.{name}"] for name in cameras]
    torch.testing.assert_close(pictures, list(plain["images"].unbind(1)))
    torch.testing.assert_close(
        [features[key] for key in ("observation.state", "action", "action_is_pad")], expected[1:]
    )
    assert as_tuple.__getitems__([]) == []


def test_hdf5_parquet_and_lerobot_give_the_same_samples(tmp_path):
    lengths = (5, 7, 4)
    numbers, positions = np.arange(16), np.concatenate([np.arange(length) for length in lengths])
    episodes = np.repeat(range(3), lengths)
    state, action = (np.stack(pair, 1, dtype=np.float32) for pair in ((numbers, positions), (numbers + 0.5, -numbers)))
    pictures = np.stack([numbered_frame(number) for number in numbers])
    (tmp_path / "aloha").mkdir()
    for episode in range(3):
        with h5py.File(tmp_path / f"aloha/episode_{episode}.hdf5", "w") as file:
            for name, values in {
                "observations/qpos": state,
                "action": action,
                "observations/images/top": pictures,
            }.items():
                file[name] = values[episodes == episode]
    cells = [{"bytes": encode_frame(picture), "path": None} for picture in pictures]
    columns = {"episode_index": episodes, "frame_index": positions, "joints": list(state), "action": list(action)}
    pq.write_table(pa.table(columns | {"top": cells}), tmp_path / "frames.parquet")
    sources = {
        "aloha": "observations/qpos",
        "frames.parquet": "joints",
        write_folder(tmp_path / "lerobot", lengths=lengths, camera="image"): STATE,
    }
    batches = []
    for source, state_column in sources.items():
        table, joints = open_table(tmp_path / source), {"state": state_column, "action": ACTION}
        dataset = ActDataset(table, **joints, horizon=6, stats=compute_act_stats(table, **joints), form="lerobot")
        batches.append(dataset.get_batch(range(16)))
        assert batches[-1].pop("sample_id")[6] == "1#1"
    assert shown_numbers(batches[0][CAMERA]) == numbers.tolist()
    for other in batches[1:]:
        torch.testing.assert_close(other, batches[0], rtol=0, atol=0)


def test_text_ids_and_late_first_frames_identify_a_sample():
    columns = COLUMNS | {"episode_index": np.array(list("aaabb")), "frame_index": np.arange(10, 15)}
    assert act(columns, stride=2).get_batch(range(3))["sample_id"] == ["a#10", "a#12", "b#13"]


def test_image_transforms_draw_for_each_camera_and_an_adapter_for_all():
    twins = COLUMNS | {"wrist": COLUMNS["top"]}
    each = act(twins, image_transforms=robowin.ColorJitter(0.2))[0]["images"]
    together = act(twins, adapter=robowin.ColorJitter(0.2, cameras="images"), form="tuple")[0][0]
    assert not torch.equal(*each)
    assert torch.equal(*together)
    assert act(image_transforms=lambda picture: picture[:, :5], cameras="top")[0]["images"].shape == (1, 3, 5, 48)


@pytest.mark.parametrize("form", ["dict", "lerobot"])
def test_it_can_be_measured(form):
    stats = compute_stats(act(stats=None, zero_padding=True, form=form))
    assert stats["action"].mean[0] == pytest.approx(np.mean([10, 20, 30, 20, 30, 30, 40, 50, 50]))
    assert stats["qpos" if form == "dict" else STATE].mean.tolist() == [5, 6, 0.6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": "top"}, r"state names \['top'\].*numeric"),
        ({"cameras": ["side"]}, r"cameras names \['side'\].*'top'"),
        ({"horizon": 0}, "horizon"),
        ({"form": "list"}, "form is 'list'"),
        ({"stats": {"arm": STATS["arm"]}}, "no statistics for 'grip'"),
        ({"stats": STATS | {"move": STATS["arm"]}}, "'action' has shape"),
        ({"columns": COLUMNS | {"top": COLUMNS["top"][:, :8]}}, "image_size"),
    ],
)
def test_mistakes_are_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        act(**options)


@pytest.mark.slow
def test_lerobots_policy_trains_on_its_form():
    pytest.importorskip("lerobot")
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.policies.act.modeling_act import ACTConfig, ACTPolicy

    pictures = {
        f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, 32, 48)) for name in ("top", "wrist")
    }
    config = ACTConfig(
        input_features={STATE: PolicyFeature(FeatureType.STATE, (3,)), **pictures},
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (2,))},
        device="cpu",
        pretrained_backbone_weights=None,
        **{"chunk_size": 3, "n_action_steps": 3, "dim_model": 32, "n_heads": 2, "dim_feedforward": 32},
    )
    loss, _ = ACTPolicy(config)(act(form="lerobot").get_batch([0, 4]))
    assert loss.requires_grad and loss.isfinite()


@pytest.mark.parametrize("return_uint8", [False, True])
def test_cameras_may_be_plain_binary_grey_or_with_alpha(return_uint8):
    top = COLUMNS["top"]
    columns = COLUMNS | {"png": list(map(encode_frame, top)), "grey": top[..., :1], "alpha": top[..., [0, 1, 2, 0]]}
    dataset = act(columns, cameras=["top", "png", "alpha", "grey"], return_uint8=return_uint8)
    expected, png, alpha, grey = dataset[2]["images"]
    assert torch.equal(png, expected) and torch.equal(alpha, expected) and torch.equal(grey, expected[[0, 0, 0]])


def test_depth_is_no_default_camera():
    depth = [{"bytes": encode_frame(np.full((32, 48), 999, np.uint16)), "path": None}] * 5
    assert act(COLUMNS | {"depth": depth}).camera_names == ("top", "wrist")


def test_ragged_joints_and_a_bare_source_are_refused():
    with pytest.raises(ValueError, match=r"'arm'.*differ in length"):
        act(COLUMNS | {"arm": [[1.0], [1.0, 2], [1.0], [1.0], [1.0]]})
    with pytest.raises(TypeError, match=r"not a pyarrow\.Table.*open_table"):
        ActDataset(pa.table({}), **JOINTS, horizon=1, stats=None)


def test_a_table_without_cameras_gives_the_images_in_its_binary_columns():
    dataset = ActDataset(open_table(frames(images=True)), state="state", action="state", horizon=2, stats=None)
    assert dataset.camera_names == ("image",) and dataset[0]["images"].shape[:2] == (1, 3)


def test_a_loader_state_saved_by_0_2_0_still_fits():
    rows = np.arange(7)
    columns = {
        "episode_index": rows // 4,
        "frame_index": rows % 4,
        "state": rows[:, None] * [1.0, 2.0],
        "action": rows[:, None] * [3.0, 4.0, 5.0],
        "top": np.zeros((7, 8, 8, 3), np.uint8),
    }
    dataset = ActDataset(open_table(columns), state="state", action="action", horizon=3, stats=None)
    assert robowin.Loader(dataset, 2).state_dict()["data_fingerprint"] == "b8b1a838c5c425a3"


@pytest.mark.parametrize("return_uint8", [False, True])
def test_cameras_decode_side_by_side_into_their_places(monkeypatch, return_uint8):
    take = Camera.take
    all_decoding = threading.Barrier(2, timeout=10)

    def take_together(camera, rows, out=None):
        all_decoding.wait()
        return take(camera, rows, out)

    table = open_table(COLUMNS, cache=False)
    dataset = ActDataset(table, **JOINTS, horizon=2, stats=None, cameras=["wrist", "top"], return_uint8=return_uint8)
    monkeypatch.setattr(reader, "count_cores", lambda: 4)
    monkeypatch.setattr(Camera, "take", take_together)
    images = dataset.get_batch([3, 1])["images"]
    assert [shown_numbers(sample) for sample in images] == [[103, 3], [101, 1]]


def test_a_camera_named_twice_fills_both_places():
    assert shown_numbers(act(cameras=["top", "wrist", "top"])[2]["images"]) == [2, 102, 2]
