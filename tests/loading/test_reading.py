import numpy as np
import pytest
from torch.utils.data import ConcatDataset, DataLoader, Subset

from robowin import Loader
from robowin.datasets.base import BatchedDataset
from tests.support.loading import Counting, flat, numbered_windows, plain, with_draw


class ThreeWays(BatchedDataset):
    read = decodes = None

    def __len__(self):
        return 4

    def get_batch(self, indices):
        return ["batch", *map(int, indices)]

    def __getitems__(self, indices):
        return [f"sample {index}" for index in indices]

    def __getitem__(self, index):
        raise AssertionError("the slowest way")


def test_the_quickest_way_to_read_is_taken():
    assert list(Loader(ThreeWays(), 4)) == [["batch", 0, 1, 2, 3]]
    assert list(Loader(Subset(Subset(ThreeWays(), [3, 2, 1]), [2, 0]), 4)) == [["batch", 1, 3]]
    assert list(Loader(Subset(ThreeWays(), [3, 2]), 2, collate_fn=tuple)) == [("sample 3", "sample 2")]


def test_a_subclass_that_changes_the_samples_is_not_bypassed():
    class OwnItem(ThreeWays):
        def __getitem__(self, index):
            return -index

    class OwnItems(ThreeWays):
        def __getitems__(self, indices):
            return [10 * int(index) for index in indices]

    class Negating:
        def __getitem__(self, index):
            return -index

    class MixedIn(Negating, ThreeWays):
        pass

    assert plain([*Loader(OwnItem(), 4), *Loader(OwnItems(), 4)]) == [[0, -1, -2, -3], [0, 10, 20, 30]]
    assert plain(Loader(MixedIn(), 4)) == [[0, -1, -2, -3]]


def test_a_foreign_get_batch_may_mean_anything_and_is_left_alone():
    class Corpus(list):
        def get_batch(self, split):
            return "a random batch"

    assert plain(Loader(Corpus(range(3)), 3)) == [[0, 1, 2]]


def test_a_wrapper_that_forwards_attributes_is_not_bypassed():
    class Negating:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return -index

        def __getattr__(self, name):
            return getattr(ThreeWays(), name)

    assert plain(Loader(Negating(), 3)) == [[0, -1, -2]]


@pytest.mark.parametrize(
    "data",
    [
        [{"x": np.full(2, n), "pair": (n, 0.5), "name": str(n)} for n in range(7)],
        numbered_windows(),
        ConcatDataset([numbered_windows(), numbered_windows(first=50)]),
        Counting(7),
    ],
)
def test_batches_equal_those_of_a_stock_dataloader(data):
    assert plain(Loader(data, 3)) == plain(DataLoader(data, 3))


def test_a_sample_draws_the_same_however_it_is_batched_and_anew_each_epoch():
    def draws_of(loader):
        return sorted(flat(batch["draw"] for batch in loader))

    data = numbered_windows(adapter=with_draw)
    loader = Loader(data, 3)
    first = draws_of(loader)
    assert len(set(first)) == len(data)
    assert first == draws_of(Loader(data, 8, shuffle=True, num_workers=2))
    assert first == draws_of(Loader(ConcatDataset([data]), 5))
    assert not set(first) & {*draws_of(loader), *draws_of(Loader(data, 3, seed=1))}
