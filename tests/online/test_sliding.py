import json
import weakref
from collections import namedtuple
from itertools import count, islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robowin import sliding_window

small = st.integers(1, 5)
shapes = st.fixed_dictionaries({"size": small, "stride": small, "dilation": small, "drop_incomplete": st.booleans()})


def expected(length, size, stride, dilation, drop_incomplete):
    windows = [list(range(first, length, dilation))[:size] for first in range(0, length, stride)]
    return [window for window in windows if len(window) == size or not drop_incomplete]


@given(st.integers(0, 30), shapes)
def test_windows_follow_the_formula(length, shape):
    assert [w.tolist() for w in sliding_window(iter(range(length)), **shape)] == expected(length, **shape)


@given(shapes)
def test_nothing_is_read_ahead(shape):
    read = []
    windows = sliding_window((read.append(item) or item for item in count()), **shape)
    assert not read
    for window in islice(windows, 4):
        assert read[-1] == window[-1]


def test_memory_is_bounded_by_the_span():
    class Item:
        pass

    alive = weakref.WeakSet()
    items = (alive.add(item := Item()) or item for _ in range(200))
    assert max(len(alive) for _ in sliding_window(items, 3, dilation=2, window_fn=len)) == 5


@given(st.integers(0, 30), shapes, st.integers(0, 8), st.booleans())
def test_a_state_resumes_at_the_next_window(length, shape, taken, in_place):
    windows = sliding_window(range(length), window_fn=list, **shape)
    before = list(islice(windows, taken))
    state = json.loads(json.dumps(windows.state_dict()))
    list(windows)
    resumed = windows if in_place else sliding_window(iter(range(length)), window_fn=list, **shape)
    resumed.load_state_dict(state)
    assert before + list(resumed) == expected(length, **shape)


def test_a_source_with_a_state_is_not_read_again():
    made = []

    def nested():
        return sliding_window(sliding_window(range(9), 1, window_fn=lambda w: made.append(w) or w[0]), 3)

    first, second = nested(), nested()
    list(islice(first, 4))
    second.load_state_dict(first.state_dict())
    assert next(second).tolist() == [4, 5, 6]
    assert len(made) == 7


def test_a_state_that_cannot_apply_is_refused():
    windows = sliding_window(iter(range(9)), 2)
    state = windows.state_dict()
    next(windows)
    for bad, message in (state, "cannot go back"), ({**state, "size": 3}, "size"), ({**state, "version": 2}, "2"):
        with pytest.raises(ValueError, match=message):
            windows.load_state_dict(bad)


def test_nested_items_are_stacked_by_leaf_even_from_a_reused_array():
    Pair, reused = namedtuple("Pair", "left right"), np.zeros(2, np.float32)

    def items():
        for step in range(3):
            reused[:] = step
            yield {"pair": Pair(reused, torch.from_numpy(reused)), "text": f"t{step}", "done": [step == 2]}

    (window,) = sliding_window(items(), 3)
    assert window["pair"].left.tolist() == window["pair"].right.tolist() == [[0, 0], [1, 1], [2, 2]]
    assert (window["pair"].left.dtype, window["pair"].right.dtype) == (np.float32, torch.float32)
    assert window["text"] == ["t0", "t1", "t2"]
    assert window["done"][0].tolist() == [False, False, True]


@pytest.mark.parametrize("items", [[{"a": 1}, {"a": 1, "b": 2}], [(1,), (1, 2)], [np.ones(2), np.ones(3)]])
def test_unlike_items_are_refused(items):
    with pytest.raises(ValueError, match="window_fn=list"):
        next(sliding_window(items, 2))


@pytest.mark.parametrize("name", ["size", "stride", "dilation"])
@pytest.mark.parametrize("value", [0, -1, 1.5, True])
def test_bad_sizes_are_refused_at_once(name, value):
    with pytest.raises(ValueError, match=name):
        sliding_window([], **{"size": 2, name: value})


def test_numbers_beside_other_values_stay_as_they_are():
    assert list(sliding_window([1, "a", None], 2)) == [[1, "a"], ["a", None]]
