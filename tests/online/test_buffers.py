from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robowin import GrowingBuffer, RingBuffer

rows = st.lists(st.integers(-100, 100), min_size=2, max_size=2)
writes = st.lists(st.lists(rows, max_size=9), max_size=3)
dtypes = st.sampled_from([torch.int16, torch.int64, torch.float32, torch.bfloat16])
both = pytest.mark.parametrize("make", [GrowingBuffer, lambda *args, **options: RingBuffer(5, *args, **options)])


def append(buffer, model, blocks):
    buffer.append(*(torch.tensor(block, dtype=torch.int64).reshape(-1, 2) for block in blocks))
    model.extend(row for block in blocks for row in block)


@given(st.lists(writes | dtypes | st.sampled_from(["mark", "rollback", "clear"]), max_size=25))
def test_a_growing_buffer_matches_a_list(operations):
    buffer, model, mark, dtype = GrowingBuffer((2,), dtype=torch.int16), [], 0, torch.int16
    for operation in operations:
        if operation == "mark":
            mark = len(model)
            assert buffer.mark() == mark
        elif operation == "rollback":
            buffer.rollback()
            del model[mark:]
        elif operation == "clear":
            buffer.clear()
            model, mark = [], 0
        elif isinstance(operation, torch.dtype):
            buffer.to(dtype := operation)
        else:
            append(buffer, model, operation)
        assert (len(buffer), buffer.view().tolist(), buffer.view().dtype) == (len(model), model, dtype)


@given(st.integers(1, 7), st.lists(writes | dtypes, max_size=25))
def test_a_ring_matches_a_deque_and_its_views_never_change(capacity, operations):
    buffer, model, views = RingBuffer(capacity, (2,)), deque(maxlen=capacity), []
    for operation in operations:
        buffer.to(operation) if isinstance(operation, torch.dtype) else append(buffer, model, operation)
        views.append((buffer.view(), list(model)))
        assert len(buffer) == len(model)
    assert all(view.tolist() == then for view, then in views)


@both
def test_the_first_block_sets_shape_and_dtype_and_is_copied(make):
    buffer, block = make(), np.ones((2, 3), np.uint8)
    buffer.append(block[::-1])
    block[:] = 0
    assert buffer.view().dtype == torch.uint8
    assert buffer.view().tolist() == [[1, 1, 1]] * 2


@both
@pytest.mark.parametrize("bad", [torch.zeros(3), torch.zeros(2, 1), torch.tensor(1), torch.zeros(1, 3, 1)])
def test_a_write_with_a_wrong_shape_changes_nothing(make, bad):
    buffer = make((3,))
    with pytest.raises(ValueError, match="block must be"):
        buffer.append(torch.ones(1, 3), bad)
    assert len(buffer) == 0


@both
@pytest.mark.parametrize("bad", [[0.5], [256], [-1]])
def test_values_that_the_dtype_would_change_are_refused(make, bad):
    with pytest.raises(ValueError, match="does not fit"):
        make((), dtype=torch.uint8).append(bad)


@both
def test_rows_hold_no_graph_and_outlive_inference_mode(make):
    buffer = make()
    with torch.inference_mode():
        buffer.append(torch.ones(2, 1))
    buffer.append(torch.ones(1, 1, requires_grad=True))
    assert len(buffer) == 3 and not buffer.view().requires_grad


@both
def test_later_rows_follow_a_move(make):
    buffer = make()
    buffer.append(torch.ones(2, 1))
    buffer.to("meta", torch.float16).append(torch.ones(3, 1))
    assert (buffer.view().device.type, buffer.view().dtype, len(buffer)) == ("meta", torch.float16, 5)


def test_a_buffer_moves_its_rows_rarely():
    for buffer in GrowingBuffer(), RingBuffer(500):
        views = [buffer.append(torch.ones(1, 1)) or buffer.view() for _ in range(2000)]
        assert len({view.untyped_storage().data_ptr() for view in views}) < 15


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match="capacity"):
        RingBuffer(0)
    with pytest.raises(ValueError, match="row_shape"):
        GrowingBuffer(3)
    with pytest.raises(ValueError, match="only 0"):
        GrowingBuffer().rollback(1)


def test_a_numpy_dtype_is_refused_at_once():
    with pytest.raises(ValueError, match="dtype"):
        GrowingBuffer(dtype=np.float32)
