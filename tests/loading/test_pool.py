"""The pooled shuffle: every sample once, well mixed, the same everywhere, and each frame decoded about once."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset

from robowin import LeRobotDataset, Loader, Mixture, Sampler, WindowDataset
from robowin.loading import pool
from robowin.loading.pool import PoolOrder
from robowin.loading.sampling import Batching
from robowin.loading.state import Position
from tests.support.lerobot_folders import CAMERA, write_folder
from tests.support.loading import numbered_table, numbered_windows, plain


def order_of(data, *, pool_size=None, seed=0, epoch=0, step=0, batch_size=32, drop_last=False, rank=0, world_size=1):
    batching = Batching(batch_size, drop_last, rank, world_size)
    requests = PoolOrder(data, seed, pool_size).requests(batching, Position(epoch, step))
    return np.concatenate([np.empty(0, int), *(request.indices for request in requests)])


def count_distinct_episodes(data, order):
    episodes = data.anchors.locate(order[: len(order) // 32 * 32])[0].reshape(-1, 32)
    return np.mean([len(set(batch)) for batch in episodes.tolist()])


@given(st.lists(st.integers(1, 90), min_size=1, max_size=8), st.integers(1, 600), st.integers(1, 4), st.booleans())
def test_each_sample_comes_once_and_ranks_get_equal_shares(lengths, pool_size, world_size, drop_last):
    data = numbered_windows(lengths)
    options = {"pool_size": pool_size, "batch_size": 5, "drop_last": drop_last, "world_size": world_size}
    shares = [order_of(data, rank=rank, **options) for rank in range(world_size)]
    assert {len(share) for share in shares} == {Batching(5, drop_last, 0, world_size).count_share(len(data))}
    every = np.concatenate(shares)
    assert len(set(every.tolist())) == min(len(every), len(data))


@given(st.integers(1, 900), st.integers(0, 120))
def test_any_stretch_of_the_order_is_worked_out_alone(pool_size, step):
    data = numbered_windows([300, 41, 500, 7, 352])
    whole = order_of(data, pool_size=pool_size, batch_size=10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "SAMPLES_AT_ONCE", 1)
        assert np.array_equal(order_of(data, pool_size=pool_size, batch_size=10, step=step), whole[10 * step :])


def test_the_order_depends_on_the_seed_the_epoch_and_the_pool_size_alone():
    data = numbered_windows([200] * 30)
    orders = [order_of(data, **options) for options in ({}, {"seed": 1}, {"epoch": 1}, {"pool_size": 500})]
    assert len({order.tobytes() for order in orders}) == 4
    assert np.array_equal(order_of(data, batch_size=7), orders[0])
    # Saved states rely on it, in every version and environment.
    assert orders[0][:6].tolist() == [2921, 1421, 903, 5802, 3478, 3064]


def test_runs_are_cut_anew_each_epoch():
    data = numbered_windows([400])
    first, second = (order_of(data, pool_size=1, epoch=epoch) for epoch in (0, 1))
    cuts = [set(order[np.abs(np.diff(order, prepend=-99)) > 32].tolist()) for order in (first, second)]
    assert len(cuts[0] & cuts[1]) < len(cuts[0]) / 2


@pytest.mark.parametrize("lengths", [[360] * 50, [60] * 3000, [2000] * 5, list(range(20, 900, 7))], ids=len)
def test_a_batch_holds_nearly_as_many_episodes_as_under_a_uniform_shuffle(lengths):
    data = numbered_windows(lengths)
    uniform = count_distinct_episodes(data, np.random.default_rng(0).permutation(len(data)))
    assert count_distinct_episodes(data, order_of(data)) >= 0.95 * uniform


@pytest.mark.parametrize(("num_episodes", "length"), [(50, 360), (600, 500), (10, 1800)])
def test_long_gops_keep_three_quarters_of_that(num_episodes, length, monkeypatch):
    monkeypatch.setattr(pool, "_count_past_keyframe", lambda data, indices: data.anchors.locate(indices)[1] % 250)
    data = numbered_windows([length] * num_episodes)
    uniform = count_distinct_episodes(data, np.random.default_rng(0).permutation(len(data)))
    assert count_distinct_episodes(data, order_of(data)) >= 0.75 * uniform


def test_a_saved_state_resumes_and_another_pool_size_is_refused():
    data = numbered_windows([90] * 6)
    loader = Loader(data, 8, shuffle="pool", pool_size=100)
    batches = iter(loader)
    for _ in range(11):
        next(batches)
    resumed = Loader(data, 8, shuffle="pool", pool_size=100, num_workers=2)
    resumed.load_state_dict(state := loader.state_dict())
    assert plain(resumed) == plain(batches)
    with pytest.raises(ValueError, match="pool_size=100"):
        Loader(data, 8, shuffle="pool").load_state_dict(state)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a, b: Mixture([a, b]),
        lambda a, b: Mixture([a, b], [1, 3], length=700),
        lambda a, b: ConcatDataset([a, Subset(b, range(5, 90, 2))]),
        lambda a, b: Subset(a, np.random.default_rng(0).permutation(len(a))[:300].tolist()),
        lambda a, b: a.filter_anchors(keep=np.arange(len(a)) % 7 > 0),
    ],
    ids=["mixture", "weighted mixture", "concatenation", "subset", "filtered"],
)
def test_nested_datasets_keep_neighbouring_frames_together(wrap):
    data = wrap(numbered_windows([200, 150, 50]), numbered_windows([60, 40], first=1000))
    assert sorted(order_of(data, epoch=1).tolist()) == list(range(len(data)))
    frames = [batch["state"][0, 0, 0].item() for batch in Loader(data, shuffle="pool", pool_size=1)]
    assert np.mean(np.abs(np.diff(frames)) < 16) > 0.75


@pytest.mark.parametrize("length", [50, 250])
def test_a_subclass_with_a_length_of_its_own_has_each_index_once(length):
    class Resized(WindowDataset):
        def __len__(self):
            return length

    data = Resized(numbered_table([60, 40]))
    assert sorted(order_of(data).tolist()) == list(range(length))
    assert sorted(order_of(ConcatDataset([data, data])).tolist()) == list(range(2 * length))


@pytest.mark.parametrize(("gop", "offsets"), [(2, [0]), (30, [0]), (2, range(-3, 1))])
def test_each_frame_is_decoded_about_once(tmp_path, gop, offsets, count_decoded):
    root = write_folder(tmp_path, lengths=[120] * 10, gop=gop, options={"sc_threshold": "0"})
    data = LeRobotDataset(root, frame_offsets={CAMERA: offsets}, cache=32 * 48 * 3 * 200)
    list(Loader(data, 8, shuffle="pool", pool_size=100, num_workers=0))
    assert 1200 <= count_decoded() <= 1200 * (1.05 if len(offsets) == 1 else 1.3)


@pytest.mark.parametrize("shuffle", [False, True, "pool"])
def test_a_sampler_gives_a_data_loader_the_loaders_batches(shuffle):
    data = numbered_windows([50, 21, 60])
    options = {"shuffle": shuffle, "seed": 3, "rank": 1, "world_size": 2}
    stock = DataLoader(data, 4, sampler=Sampler(data, **options))
    ours = Loader(data, 4, **options)
    assert len(stock) == len(ours)
    assert plain([stock, stock]) == plain([ours, ours])


def test_a_sampler_resumes_and_follows_set_epoch():
    data = numbered_windows([50, 21, 60])
    sampler = Sampler(data, shuffle="pool")
    sampler.set_epoch(4)
    indices = iter(sampler)
    seen = [next(indices) for _ in range(45)]
    resumed = Sampler(data, shuffle="pool")
    resumed.load_state_dict(sampler.state_dict())
    resumed.set_epoch(4)
    assert seen + list(resumed) == order_of(data, epoch=4).tolist()
    assert list(resumed) == list(sampler) == order_of(data, epoch=5).tolist()


def test_a_loader_sets_the_epoch_of_a_sampler_that_has_moved_on_by_itself():
    data = numbered_windows([50, 21])
    ours = Loader(data, 4, shuffle="pool")
    through_sampler = Loader(data, 4, sampler=Sampler(data, shuffle="pool"))
    for epoch in 0, 0, 5, 6, 2:
        ours.set_epoch(epoch)
        through_sampler.set_epoch(epoch)
        assert plain(through_sampler) == plain(ours)


def test_what_a_pool_cannot_do_is_refused():
    with pytest.raises(TypeError, match="robowin dataset"):
        Loader(range(9), shuffle="pool")
    with pytest.raises(ValueError, match="only to shuffle"):
        Loader(numbered_windows(), shuffle=True, pool_size=5)
    with pytest.raises(TypeError, match="shuffle"):
        Sampler(numbered_windows(), shuffle="pools")
