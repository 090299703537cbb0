import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, RandomSampler

from robowin import Loader
from tests.support.loading import Counting, NoisePicker, flat, numbered_table, numbered_windows, plain


def test_unshuffled_order_is_kept_every_epoch():
    loader = Loader(list(range(5)), 2)
    assert plain(loader) == plain(loader) == [[0, 1], [2, 3], [4]]
    assert plain(Loader(list(range(5)), 2, drop_last=True)) == [[0, 1], [2, 3]]


def test_shuffled_order_depends_on_seed_and_epoch_alone():
    loader = Loader(range(50), 8, shuffle=True, seed=3)
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second != flat(Loader(range(50), 8, shuffle=True, seed=4)) != first
    again = Loader(range(50), 5, shuffle=True, seed=3)
    again.set_epoch(1)
    assert flat(again) == second
    again.set_epoch(1)
    assert flat(again) == second


def test_the_shuffle_is_the_one_that_saved_states_refer_to():
    assert flat(Loader(range(10), shuffle=True)) == [4, 6, 2, 7, 3, 5, 9, 0, 8, 1]


def test_a_loop_after_a_break_is_the_next_epoch_whole():
    whole, broken = Loader(range(20), 4, shuffle=True), Loader(range(20), 4, shuffle=True)
    list(whole)
    next(iter(broken))
    iter(broken)
    assert plain(broken) == plain(whole)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, pytest.param({"num_workers": 1, "workers": "process"}, marks=pytest.mark.slow)],
)
def test_global_random_state_is_untouched(options):
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            plain(torch.get_rng_state()),
        )

    before = states()
    list(Loader(range(9), 2, shuffle=True, **options))
    list(Loader(Counting(9), 2, stream_shuffle_size=4, **options))
    list(Loader(range(9), 2, sampler=RandomSampler(range(9)), **options))
    assert states() == before


@given(st.integers(0, 40), st.integers(1, 6), st.integers(1, 5), st.booleans(), st.booleans(), st.booleans())
def test_ranks_get_equal_batches_and_cover_the_data(length, size, world, shuffle, drop_last, streamed):
    data = Counting(length) if streamed else range(length)
    order = {"stream_shuffle_size": 5 * shuffle} if streamed else {"shuffle": shuffle}
    loaders = [Loader(data, size, drop_last=drop_last, rank=r, world_size=world, **order) for r in range(world)]
    epochs = plain(loaders)
    assert len({tuple(map(len, epoch)) for epoch in epochs}) == 1
    assert streamed or len(epochs[0]) == len(loaders[0])
    seen = flat(flat(epochs))
    if drop_last:
        assert len(seen) == len(set(seen)) == length - length % (size * world)
    else:
        assert set(seen) == set(range(length))
        assert len(seen) - length < world


def test_torchrun_sets_the_rank_before_the_process_group_exists(monkeypatch):
    loader = Loader(range(6), 3)
    for name, value in {"TORCHELASTIC_RUN_ID": "run", "RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert plain(loader) == [[1, 3, 5]]
    assert flat(Loader(range(6), 3, world_size=1)) == list(range(6))


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_a_sampler_is_never_sharded_again(form):
    loader = Loader(range(10), 2, sampler=form([9, 3, 3, 0, 5]), rank=1, world_size=2)
    assert (plain(loader), len(loader)) == ([[9, 3], [3, 0], [5]], 3)
    dropping = Loader(range(10), 2, sampler=form([9, 3, 3, 0, 5]), drop_last=True)
    assert (plain(dropping), len(dropping)) == ([[9, 3], [3, 0]], 2)


def test_a_random_sampler_differs_by_seed_epoch_and_rank():
    sampler = RandomSampler(range(30))
    loaders = [Loader(range(30), sampler=sampler, **more) for more in ({}, {"seed": 1}, {"rank": 1, "world_size": 2})]
    assert len({tuple(flat(loader)) for loader in loaders * 2}) == 6
    assert sampler.generator is None


def test_a_sampler_that_counts_its_own_epochs_obeys_both_the_loader_and_its_owner():
    class AsInLeRobot:
        _epoch = 0

        def set_epoch(self, epoch):
            self._epoch = epoch

        def __iter__(self):
            self._epoch += 1
            return iter([self._epoch - 1])

    loader = Loader(range(9), sampler=AsInLeRobot())
    loader.sampler.set_epoch(5)
    assert flat(loader) == [5]
    loader.set_epoch(3)
    assert flat(loader) + flat(loader) == [3, 4]


def test_a_sampler_may_give_keys():
    assert plain(Loader({"a": 1, "b": 2}, 2, sampler=["b", "a"])) == [[2, 1]]


def test_a_sampler_follows_the_epoch_unless_its_owner_sets_one():
    def order_of(epoch):
        sampler = DistributedSampler(range(30), num_replicas=2, rank=0)
        sampler.set_epoch(epoch)
        return list(sampler)

    loader = Loader(range(30), 4, sampler=DistributedSampler(range(30), num_replicas=2, rank=0))
    assert [flat(loader), flat(loader)] == [order_of(0), order_of(1)]
    loader.sampler.set_epoch(7)
    assert flat(loader) == order_of(7)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, pytest.param({"num_workers": 2, "workers": "process"}, marks=pytest.mark.slow)],
)
def test_a_sampler_of_batches_picks_the_windows_and_runs_on_across_epochs(options):
    data, picker = numbered_windows(), NoisePicker(world_size=2)
    loader = Loader(data, sampler=picker, **options)
    assert (loader.batch_size, len(loader)) == (4, 3)
    expected = [data.get_batch(indices) | extras for indices, extras in map(picker.batch_at, range(6))]
    assert plain(loader) + plain(loader) == plain(expected)


def test_extras_need_a_dict_without_their_keys():
    with pytest.raises(TypeError, match="must be a dict"):
        list(Loader(range(20), sampler=NoisePicker()))
    with pytest.raises(ValueError, match="noise"):
        list(Loader([{"noise": 0}] * 20, sampler=NoisePicker()))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (range(4), {"batch_size": 0}, "batch_size"),
        (range(4), {"batch_size": 2.0}, "batch_size"),
        (range(4), {"seed": -1}, "seed"),
        (range(4), {"num_workers": -1}, "num_workers"),
        (range(4), {"workers": "fibre"}, "workers"),
        (range(4), {"multiprocessing_context": "spawn"}, "multiprocessing_context"),
        (range(4), {"collate_fn": "stack"}, "collate_fn"),
        (range(4), {"rank": 2, "world_size": 2}, "rank"),
        (range(4), {"rank": 1}, "world_size"),
        (range(4), {"world_size": 2}, "needs a rank"),
        (range(4), {"device": "abacus"}, "device"),
        (range(4), {"shuffle": True, "sampler": [0]}, "shuffle"),
        (range(4), {"sampler": 3}, "sampler"),
        (range(4), {"batch_size": 8, "sampler": NoisePicker()}, "sampler's 4"),
        (range(4), {"sampler": NoisePicker()}, "among 20 samples"),
        (range(4), {"stream_shuffle_size": 2}, "shuffle=True"),
        (Counting(4), {"shuffle": True}, "stream_shuffle_size"),
        (Counting(4), {"sampler": [0]}, "sampler"),
        (Counting(4), {"stream_shuffle_size": -1}, "stream_shuffle_size"),
    ],
)
def test_an_option_that_is_wrong_or_does_not_apply_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        Loader(data, **options)


@pytest.mark.parametrize(
    "data", ["lerobot/pusht", {"state": [1]}, numbered_table(), 7, None, torch.utils.data.Dataset()]
)
def test_what_is_not_data_is_refused(data):
    with pytest.raises(TypeError, match="data must be"):
        Loader(data)
