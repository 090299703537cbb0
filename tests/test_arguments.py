"""Every argument and attribute takes effect or is refused."""

import pickle
import threading

import numpy as np
import pytest
import torch

import robowin
from tests.support.loading import Recording, flat, numbered_table, numbered_windows
from tests.support.video_files import encode_frame, numbered_frame

STATS = {"x": {"mean": [0, 0], "std": [1, 1]}}


def act(**options):
    return robowin.ActDataset(numbered_table(), state="state", action="state", horizon=2, stats=None, **options)


def sampler(**options):
    return robowin.CouplingSampler(robowin.solve_coupling([[0.0], [1.0]], groups=None, epsilon=0), 2, **options)


def loader(**options):
    return robowin.Loader(range(4), **options)


@pytest.mark.parametrize(
    ("build", "flag"),
    [
        *((loader, flag) for flag in ("shuffle", "drop_last", "pin_memory")),
        *((act, flag) for flag in ("zero_padding", "real_robot", "return_uint8")),
        (sampler, "return_indices"),
        (robowin.History, "return_uint8"),
        (robowin.ColorJitter, "shared"),
        (lambda **flag: robowin.RandomCrop((2, 2), **flag), "shared"),
        (lambda **flag: robowin.NotIdle("state", **flag), "is_velocity"),
        (lambda **flag: robowin.sliding_window([], 2, **flag), "drop_incomplete"),
        (lambda **flag: robowin.open_table({}, **flag), "swap_red_blue"),
    ],
)
@pytest.mark.parametrize("value", ["false", 1])
def test_a_flag_must_be_a_bool(build, flag, value):
    with pytest.raises(TypeError, match=flag):
        build(**{flag: value})


def test_numpys_bools_are_bools():
    assert loader(shuffle=np.True_).state_dict() == loader(shuffle=True).state_dict()


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (loader, ["seed", "shuffle", "sampler", "dataset", "batch_size", "rank"]),
        (numbered_windows, ["adapter", "frame_offsets", "table", "stride"]),
        (act, ["normalize", "horizon", "image_transforms", "camera_names"]),
        (sampler, ["epsilon", "top_k", "coupling"]),
        (robowin.History, ["adapter", "image_size"]),
        (robowin.GrowingBuffer, ["dtype", "device"]),
        (lambda: robowin.RingBuffer(2), ["capacity", "row_shape"]),
        (lambda: robowin.ReplayBuffer(2), ["capacity", "fps", "image_size"]),
        (lambda: robowin.WindowStream([]), ["stride", "adapter"]),
        (lambda: robowin.Normalize(STATS, {"x": "mean_std"}), ["stats", "modes"]),
    ],
)
def test_an_argument_cannot_be_assigned_later(build, names):
    built = build()
    for target in built, pickle.loads(pickle.dumps(built)):
        for name in names:
            with pytest.raises(AttributeError, match=f"{name} cannot be changed"):
                setattr(target, name, None)


def test_a_subclass_may_use_those_names_itself():
    class Strided(robowin.WindowDataset):
        def __init__(self, table, stride):
            super().__init__(table, stride=stride)
            self.stride = stride

    assert Strided(numbered_table(), 2).stride == 2


def test_a_loaders_workers_and_collate_apply_from_the_next_loop():
    threads = set()
    batches = robowin.Loader(Recording(4, lambda _: threads.add(threading.current_thread())), 2, num_workers=0)
    batches.num_workers = 1
    batches.collate_fn = lambda samples: samples[::-1]
    assert flat(batches) == [1, 0, 3, 2]
    assert threading.current_thread() not in threads
    with pytest.raises(ValueError, match="num_workers"):
        batches.num_workers = "2"


def test_an_assigned_statistic_is_the_one_that_is_used():
    stats = robowin.Statistics.from_lerobot(STATS)
    stats["x"].std = [2, 4]
    assert robowin.Normalize(stats, {"x": "mean_std"})({"x": np.ones(2)})["x"].tolist() == [0.5, 0.25]
    with pytest.raises(ValueError, match="one shape"):
        stats["x"].std = [1, 2, 3]


def decoded(**options):
    table = numbered_table((1,), top=[encode_frame(numbered_frame(0))])
    return robowin.WindowDataset(table, column_transforms={"top": robowin.images_to_tensor}, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: robowin.WindowDataset(numbered_table(), pad_values={"state": 0}), "pad_values applies only"),
        (lambda: decoded(return_uint8=True), "return_uint8 does not reach"),
        (lambda: act(mode="min_max"), "needs stats"),
        (lambda: act(image_transforms=abs), "needs a camera"),
        (lambda: robowin.ColorJitter(0.1, cameras="top")(torch.zeros(3, 4, 4)), "cannot apply"),
        (lambda: robowin.RandomCrop((2, 2), shared=True)(torch.zeros(3, 4, 4)), "cannot apply"),
        (lambda: robowin.RandomCrop((2, 2), resize_to=0), "resize_to"),
        (lambda: robowin.ColorJitter(0.1)(torch.full((3, 4, 4), 200.0)), "floats in"),
        (lambda: robowin.ColorJitter(0.1)(torch.full((3, 4, 4), -2.0)), "before Normalize"),
        (lambda: robowin.Concatenate(["a", "b"], "c", [1, 2])({"a": [0, 0], "b": [0]}), "have the widths"),
        (lambda: robowin.Concatenate(["a", "b"], "c", [3]), "one number for each"),
        (lambda: robowin.DropTime("a", index=True), "index"),
        (lambda: robowin.RelativeActions(current="-1"), "current"),
        (lambda: robowin.WindowStream([], group_key="a", order_key="a"), "different columns"),
        (lambda: robowin.NotIdle("state", action_threshold=1)(numbered_table()), "needs an action"),
    ],
)
def test_an_argument_that_cannot_apply_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
