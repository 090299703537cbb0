import io
import json
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler, Subset, TensorDataset, WeightedRandomSampler

import robowin
from robowin import Loader
from tests.support.lerobot_folders import write_folder
from tests.support.loading import Counting, NoisePicker, Recording, numbered_windows, plain, with_draw

KINDS = {
    "shuffled": lambda **more: Loader(numbered_windows(adapter=with_draw), 6, shuffle=True, **more),
    "ranked": lambda **more: Loader(range(21), 3, shuffle=True, rank=1, world_size=2, drop_last=True, **more),
    "sampler": lambda **more: Loader(range(21), 3, sampler=DistributedSampler(range(21), 2, 0), **more),
    "random sampler": lambda **more: Loader(range(9), 3, sampler=WeightedRandomSampler(range(9), 12), **more),
    "seeded sampler": lambda **more: Loader(range(9), 3, sampler=seeded_sampler(9, 0), **more),
    "batch sampler": lambda **more: Loader(numbered_windows(), sampler=NoisePicker(), **more),
    "stream": lambda **more: Loader(Counting(14), 4, stream_shuffle_size=5, **more),
}


def seeded_sampler(length, seed):
    return RandomSampler(range(length), generator=torch.Generator().manual_seed(seed))


def state_after(loader, steps):
    batches = iter(loader)
    list(islice(batches, steps))
    return loader.state_dict()


def resumed(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("before", "after"), [(0, 2), (3, 0)])
def test_resume_goes_on_at_exactly_the_next_batch(kind, before, after):
    make = KINDS[kind]
    whole = make()
    _, second, third = plain([whole] * 3)
    for steps in range(len(second) + 1):
        stopped = make(num_workers=before)
        list(stopped)
        loader = resumed(make(num_workers=after), state_after(stopped, steps))
        assert plain([loader, loader]) == [second[steps:], third]


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_saved_between_epochs_begins_the_next(kind):
    loader = KINDS[kind]()
    list(loader)
    assert plain(resumed(KINDS[kind](), loader.state_dict())) == plain(loader)


def test_a_resumed_loader_can_be_saved_again():
    make = KINDS["shuffled"]
    state = state_after(make(), 1)
    assert resumed(make(), state).state_dict() == state
    assert plain(resumed(make(), state_after(resumed(make(), state), 2))) == plain(make())[3:]


def test_set_epoch_keeps_a_loaded_place_only_in_its_own_epoch():
    make = KINDS["shuffled"]
    first, second = plain([make()] * 2)
    for epoch, expected in [(0, first[2:]), (1, second)]:
        loader = resumed(make(), state_after(make(), 2))
        loader.set_epoch(epoch)
        assert (loader.epoch, plain(loader)) == (epoch, expected)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": range(39, -1, -1)}])
def test_skipped_batches_are_not_read(options):
    data = Recording(40)
    state = state_after(Loader(Recording(40), 4, **options), 7)
    assert torch.cat(list(resumed(Loader(data, 4, **options), state))).tolist() == data.reads
    assert len(data.reads) == 12


def test_a_state_loads_with_weights_only():
    state = state_after(Loader(numbered_windows(), np.int64(2), seed=np.int64(1), sampler=range(9)), 1)
    torch.save(state, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state


def test_one_ranks_state_serves_another():
    def make(rank):
        return Loader(range(20), 2, sampler=DistributedSampler(range(20), 2, rank), rank=rank, world_size=2)

    assert plain(resumed(make(1), state_after(make(0), 2))) == plain(make(1))[2:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"batch_size": 3}, "batch_size"),
        ({"rank": 0, "world_size": 2}, "world_size"),
        ({"shuffle": True}, "shuffle"),
        ({"drop_last": True}, "drop_last"),
        ({"data": range(9)}, "data_length"),
    ],
)
def test_a_state_from_other_arguments_is_refused(change, message):
    arguments = {"data": range(8), "batch_size": 2}
    with pytest.raises(ValueError, match=message):
        resumed(Loader(**arguments | change), Loader(**arguments).state_dict())


@pytest.mark.parametrize(
    "make",
    [
        lambda n: numbered_windows(first=n),
        lambda n: numbered_windows(lengths=(7 + n, 9 - n)),
        lambda n: numbered_windows(offsets=(0, 1 + n)),
        lambda n: numbered_windows().filter_anchors(skip_first=n, skip_last=1 - n),
        lambda n: robowin.Mixture([numbered_windows(), numbered_windows()], [1 + n, 2 - n]),
        lambda n: Subset(Recording(9), [0, 3 + n]),
        lambda n: TensorDataset(torch.arange(9) + n),
        lambda n: [{"x": np.full(3, n), "owner": object()}] * 9,
    ],
)
def test_other_data_of_equal_length_is_refused(make):
    state = Loader(make(0)).state_dict()
    assert resumed(Loader(make(0)), state).state_dict() == state
    assert len(make(0)) == len(make(1))
    with pytest.raises(ValueError, match="data_fingerprint"):
        resumed(Loader(make(1)), state)


def test_a_dataset_with_no_fingerprint_is_known_by_its_length():
    state = state_after(Loader(Recording(4)), 3)
    assert plain(resumed(Loader(Recording(4)), state)) == [[3]]
    with pytest.raises(ValueError, match="data_length was 4 and is now 5"):
        resumed(Loader(Recording(5)), state)


def test_the_same_dataset_in_another_folder_is_accepted(tmp_path):
    for name in ("here", "there"):
        write_folder(tmp_path / name)
    here, there = (Loader(robowin.LeRobotDataset(tmp_path / name), 2, shuffle=True) for name in ("here", "there"))
    expected = plain(here)[1:]
    here.set_epoch(0)
    assert plain(resumed(there, state_after(here, 1))) == expected


def test_a_sampler_with_a_generator_gives_its_own_passes_whatever_the_epochs_are_called():
    twin = seeded_sampler(9, 0)
    loader = Loader(range(9), 9, sampler=seeded_sampler(9, 0))
    later = Loader(range(9), 9, sampler=seeded_sampler(9, 0))
    for epoch in (100, 200):
        loader.set_epoch(epoch)
        assert plain(loader) == [list(twin)]
    assert plain(resumed(later, loader.state_dict())) == [list(twin)]


def test_a_sampler_that_cannot_repeat_its_order_is_refused():
    def make(seed):
        return Loader(range(99), 2, sampler=seeded_sampler(99, seed))

    with pytest.raises(ValueError, match="other indices"):
        list(resumed(make(1), state_after(make(0), 3)))
    with pytest.raises(ValueError, match="seed=1"):
        resumed(Loader(range(20), sampler=NoisePicker(1)), Loader(range(20), sampler=NoisePicker()).state_dict())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state | {"version": 2}, "version 2"),
        (lambda state: state | {"step": -1}, "step"),
        (lambda state: {"loader": state}, "lacks"),
        (lambda state: None, "must be a dict"),
    ],
)
def test_a_malformed_state_is_refused(spoil, message):
    loader = Loader(range(4))
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(spoil(loader.state_dict()))
