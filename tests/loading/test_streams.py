from itertools import count, islice

import pytest
from torch.utils.data import IterableDataset

from robowin import Loader
from tests.support.loading import Counting, flat, plain


@pytest.mark.parametrize("options", [{}, {"num_workers": 3}, {"num_workers": 2, "workers": "process"}])
def test_each_item_comes_once_and_in_order(options):
    loader = Loader(Counting(23), 4, **options)
    assert flat(loader) == flat(loader) == list(range(23))
    assert flat(Loader((item for item in range(23)), 4, **options)) == list(range(23))


def test_the_shuffle_is_seeded_and_new_each_epoch():
    loader = Loader(Counting(100), 7, stream_shuffle_size=10)
    first = flat(loader)
    second = flat(loader)
    assert sorted(first) == sorted(second) == list(range(100)) != first != second
    assert flat(Loader(Counting(100), 7, stream_shuffle_size=10, num_workers=2)) == first


def test_the_shuffle_buffer_is_bounded():
    endless = count()
    taken = flat(islice(Loader(endless, 5, stream_shuffle_size=10), 20))
    assert len(set(taken)) == 100
    assert next(endless) < 110


def test_a_break_leaves_the_generator_open():
    loader = Loader((item for item in range(6)), 2)
    assert plain(next(iter(loader))) == [0, 1]
    assert flat(loader) == [2, 3, 4, 5]


@pytest.mark.parametrize("options", [{"num_workers": 3}, {"stream_shuffle_size": 9}])
def test_a_break_loses_nothing_of_a_generator_and_keeps_its_state_true(options):
    def make():
        return Loader((item for item in range(20)), 2, **options)

    whole = plain(make())
    loader = make()
    resumed = make()
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert plain(next(iter(loader))) == whole[epoch]
    resumed.load_state_dict(loader.state_dict())
    assert plain(loader) == plain(resumed) == whole[3:]


def test_a_generator_cannot_go_back_to_an_earlier_state():
    loader = Loader(count())
    state = loader.state_dict()
    list(islice(loader, 3))
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match="cannot go back"):
        next(iter(loader))


class Wrapping(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return self.items


@pytest.mark.parametrize("wrap", [iter, Wrapping])
def test_a_used_up_iterator_is_not_an_empty_epoch(wrap):
    loader = Loader(wrap(iter(range(4))), 2)
    list(loader)
    with pytest.raises(ValueError, match="used up"):
        list(loader)


@pytest.mark.parametrize("base", [object, IterableDataset])
def test_a_stream_that_rewinds_and_returns_itself_lasts_many_epochs(base):
    class Rewinding(base):
        def __iter__(self):
            self.items = iter(range(3))
            return self

        def __next__(self):
            return next(self.items)

    loader = Loader(Rewinding(), 2)
    assert flat(loader) == flat(loader) == [0, 1, 2]


def test_a_stream_hears_of_the_epoch():
    class Epochs(Counting):
        def set_epoch(self, epoch):
            self.length = epoch + 1

    loader = Loader(Epochs(0), 9)
    assert [flat(loader), flat(loader)] == [[0], [0, 1]]


def test_only_a_sized_stream_has_a_length():
    assert len(Loader({1, 2, 3}, 2)) == 2
    with pytest.raises(TypeError):
        len(Loader(Counting(3), 2))
