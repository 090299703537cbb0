from itertools import count, islice

import pytest

from robowin import Loader
from tests.support.loading import Counting, flat, plain


@pytest.mark.parametrize("options", [{}, {"num_workers": 3}, {"num_workers": 2, "workers": "process"}])
def test_each_item_comes_once_and_in_order(options):
    loader = Loader(Counting(23), 4, **options)
    assert flat(loader) == flat(loader) == list(range(23))
    assert flat(Loader((item for item in range(23)), 4, **options)) == list(range(23))


def test_the_shuffle_is_seeded_and_new_each_epoch():
    loader = Loader(Counting(100), 7, stream_shuffle_size=10)
    first, second = flat(loader), flat(loader)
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


def test_a_used_up_iterator_is_not_an_empty_epoch():
    loader = Loader(iter(range(4)), 2)
    list(loader)
    with pytest.raises(ValueError, match="used up"):
        list(loader)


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
