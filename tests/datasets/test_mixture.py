import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from robowin import LeRobotDataset, Loader, Mixture, MixturePart, Normalize, Sampler, WindowDataset, compute_stats
from tests.support.lerobot_folders import write_folder
from tests.support.loading import flat, numbered_table, numbered_windows, plain, with_draw
from tests.support.video_files import shown_numbers


def pictures(count, size=4):
    return np.full((count, size, size, 3), 200, dtype=np.uint8)


def one_arm(**options):
    table = numbered_table((6, 4), width=2, fps=10, top=pictures(10))
    return WindowDataset(
        table,
        delta_timestamps={"state": [0, 0.1], "top": [-0.1, 0]},
        boundary="pad",
        **options,
    )


def two_arms(**options):
    table = numbered_table((20,), fps=30, joints=np.arange(60, dtype=np.float32).reshape(20, 3) + 100)
    return WindowDataset(table, columns=["joints"], delta_timestamps={"joints": [0, 0.1]}, boundary="pad", **options)


def unlike(*arguments, **options):
    return Mixture([one_arm(), MixturePart(two_arms(), rename={"joints": "state"})], *arguments, **options)


def anchors_of(batches):
    return flat(batch["state"][:, 0, 0] for batch in batches)


def test_without_weights_it_is_the_datasets_end_to_end():
    first, second = numbered_windows((3,)), numbered_windows((4,), first=50)
    expected = [sample | {"dataset_index": n} for n, data in enumerate([first, second]) for sample in data[:]]
    assert plain(Mixture([first, second]).at_epoch(3)[:]) == plain(expected)


def test_keys_are_renamed_and_vectors_padded_at_each_frame_rate():
    batch = unlike().get_batch([10, 1, 29])
    assert plain(batch["state"]) == [
        [[100, 101, 102], [109, 110, 111]],
        [[1, 1, 0], [2, 2, 0]],
        [[157, 158, 159], [157, 158, 159]],
    ]
    assert plain(batch["state_dim_is_pad"]) == [[0, 0, 0], [0, 0, 1], [0, 0, 0]]
    assert plain(batch["state_is_pad"]) == [[0, 0], [0, 0], [0, 1]]
    assert plain(batch["dataset_index"]) == [1, 0, 1]
    assert "joints" not in batch


def test_widths_pad_further():
    sample = unlike(widths={"state": 5})[1]
    assert plain([sample["state"][0], sample["state_dim_is_pad"]]) == [[1, 1, 0, 0, 0], [0, 0, 1, 1, 1]]


def test_an_absent_camera_is_black_and_masked():
    mixture = unlike()
    batch = mixture.get_batch([12, 0])
    assert torch.equal(batch["top"][1], one_arm()[0]["top"]) and not batch["top"][0].any()
    assert plain([batch["top_is_absent"], batch["top_is_pad"]]) == [[1, 0], [[1, 1], [1, 0]]]
    assert list(mixture.get_batch([12])) == list(mixture.get_batch([])) == list(batch)


def test_lerobot_datasets_mix_with_others_and_absent_text_is_empty(tmp_path):
    recorded = LeRobotDataset(write_folder(tmp_path), return_uint8=True)
    (camera,) = recorded.cameras
    mixture = Mixture([recorded, numbered_windows()])
    (batch,) = DataLoader(mixture, 2, sampler=[3, len(recorded)])
    assert plain(batch) == plain(mixture.get_batch([3, len(recorded)]))
    assert (batch["task"], shown_numbers(batch[camera])) == ([recorded[3]["task"], ""], [3, 0])
    assert mixture.decodes and not Mixture([numbered_windows()]).decodes
    with pytest.raises(ValueError, match="a str in dataset 0, a list in dataset 1"):
        Mixture([recorded, numbered_windows((1,), task=["pour"])])


def test_each_dataset_has_its_own_statistics_which_inverse_undoes():
    datasets = {"state": one_arm(), "joints": two_arms()}
    parts = [
        MixturePart(data, {key: "x"}, Normalize(compute_stats(data.table, columns=[key]), {key: "mean_std"}))
        for key, data in datasets.items()
    ]
    mixture = Mixture(parts)
    batch = mixture.get_batch(range(30))
    for number, (key, data) in enumerate(datasets.items()):
        values = batch["x"][batch["dataset_index"] == number]
        assert values[:, 0, 0].mean() == pytest.approx(0, abs=1e-5)
        restored = mixture.inverse({"x": values}, number)
        torch.testing.assert_close(restored, {key: data.get_batch(range(len(data)))[key]})


def test_weights_set_the_shares_and_an_epoch_holds_every_sample():
    mixture = unlike([3, 1])
    assert Counter(plain(mixture.get_batch(range(len(mixture)))["dataset_index"])) == {0: 60, 1: 20}
    assert len(set(anchors_of(Loader(mixture, 7)))) == 30
    assert anchors_of(Loader(unlike(np.array([1, 0])), 7)) == list(range(10))


@given(st.integers(1, 12), st.integers(1, 30))
def test_over_epochs_every_sample_comes_equally_often(size, length):
    loader = Loader(Mixture([numbered_windows((size,))], length=length), 32)
    seen = Counter()
    for _ in range(5):
        seen.update(anchors_of(loader))
        counts = [seen[index] for index in range(size)]
        assert max(counts) - min(counts) <= 1
    assert seen.total() == 5 * length


def test_a_short_epoch_spreads_over_the_whole_dataset():
    anchors = anchors_of(Loader(Mixture([numbered_windows((1000,))], length=50), 50))
    assert {anchor // 100 for anchor in anchors} == set(range(10))


def test_a_stock_dataloader_and_a_pickle_give_the_same_batches():
    mixture = unlike([1, 1])
    assert plain(DataLoader(mixture, 7)) == plain(Loader(mixture, 7))
    assert plain(pickle.loads(pickle.dumps(mixture))[:]) == plain(mixture[:])


def test_it_is_deterministic_and_resumes_with_augmentation():
    def make(**options):
        mixture = Mixture([one_arm(adapter=with_draw), two_arms(adapter=with_draw)], [1, 2], length=17)
        loader = Loader(mixture, 4, shuffle=True, **options)
        loader.set_epoch(2)
        return loader

    whole, stopped, resumed = plain(make(num_workers=0)), make(num_workers=3), make(num_workers=1)
    begun = plain(islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    assert begun + plain(resumed) == whole
    assert len(set(flat(batch["draw"] for batch in whole))) == 17


def test_a_batch_reads_each_dataset_once(monkeypatch):
    mixture, calls, read = unlike(), [], WindowDataset.read
    monkeypatch.setattr(WindowDataset, "read", lambda self, at: calls.append(len(at)) or read(self, at))
    mixture.get_batch([0, 20, 1, 21, 2])
    assert sorted(calls) == [2, 3]


def test_the_adapter_sees_the_mixed_sample():
    assert plain(unlike(adapter=lambda sample: sample["state_dim_is_pad"].sum()).get_batch([0, 10])) == [1, 0]


def test_windows_must_cover_the_same_times_to_the_nearest_frame():
    slow = numbered_windows(offsets=(0, 1, 2), fps=30)
    assert len(Mixture([slow, numbered_windows(offsets=(0, 2, 3), fps=50)])) == 40
    datasets = [slow, numbered_windows(offsets=(0, 1, 2), fps=10)]
    with pytest.raises(ValueError, match=r"'state' has 3 steps from 0 s to 0.0667 s.*delta_timestamps"):
        Mixture(datasets)
    assert len(Mixture(datasets, same_times=False)) == 40


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mixture([]), "one or more"),
        (lambda: Mixture([one_arm().filter_anchors(skip_first=99)]), "none empty"),
        (lambda: Mixture(one_arm()), "list of datasets"),
        (lambda: Mixture([[1, 2]]), "WindowDataset"),
        (lambda: Mixture([one_arm(adapter=lambda sample: sample["state"])]), "must give dicts"),
        (lambda: Mixture([MixturePart(one_arm(), {"wrist": "top"})]), "wrist"),
        (lambda: Mixture([unlike()]), "dataset_index"),
        (lambda: Mixture([one_arm(), one_arm(return_uint8=True)]), "return_uint8"),
        (lambda: Mixture([numbered_windows((2,), top=pictures(2, size)) for size in (4, 6)]), "image_size"),
        (
            lambda: Mixture([numbered_windows(), numbered_windows(offsets=[0])], same_times=False),
            "one length",
        ),
        (lambda: unlike([1]), "weights"),
        (lambda: unlike([1, -1]), "weights"),
        (lambda: unlike([0, 0]), "weights"),
        (lambda: unlike([1, float("nan")]), "weights"),
        (lambda: unlike([1, 1e-12]), "shorter length"),
        (lambda: unlike([99, 1], length=10), "too short"),
        (lambda: unlike(length=0), "length"),
        (lambda: unlike(widths={"state": 2}), "3 or more"),
        (lambda: unlike(widths={"top": 9}), "vectors"),
        (lambda: unlike(widths={"action": 9}), "Choose from"),
    ],
)
def test_what_cannot_be_mixed_is_refused_at_construction(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_value_whose_width_varies_is_refused_and_not_spread():
    data = numbered_windows(adapter=lambda sample: {"tokens": torch.ones(1 if sample["frame_index"] else 3)})
    with pytest.raises(ValueError, match=r"dataset 0, 'tokens' has shape \[3\]"):
        Mixture([data])[1]


def test_bfloat16_stays_so():
    datasets = [numbered_windows(width=n, adapter=lambda sample: {"x": sample["state"].bfloat16()}) for n in (1, 2)]
    values = Mixture(datasets)[0]["x"]
    assert (values.dtype, values.tolist()) == (torch.bfloat16, [[0, 0], [1, 0]])


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class BatchWrapper(Wrapper):
    def __getitems__(self, indices):
        return self.inner.get_batch(indices)


class OwnMixture(Mixture):
    def __getitem__(self, index):
        return super().__getitem__(index)


@pytest.mark.parametrize("shuffle", [True, "pool"])
@pytest.mark.parametrize("way", ["plain", "wrapped", "subclass", pytest.param("workers", marks=pytest.mark.slow)])
def test_a_sampler_moves_the_mixture_through_the_epochs_of_a_loader(shuffle, way):
    kind = OwnMixture if way == "subclass" else Mixture
    mixture = kind([numbered_windows((30, 30)), numbered_windows((7,))], [1, 1], length=20)
    sampler = Sampler(mixture, shuffle=shuffle)
    workers = {"num_workers": 1, "persistent_workers": True} if way == "workers" else {}
    stock = DataLoader(Wrapper(mixture) if way == "wrapped" else mixture, 8, sampler=sampler, **workers)
    loader = Loader(mixture, 8, shuffle=shuffle)
    epochs = [plain(list(stock)) for _ in range(3)]
    assert epochs == [plain(list(loader)) for _ in range(3)]
    assert mixture.epoch == 0


def test_get_batch_follows_the_epoch_of_a_sampler_too():
    mixture = Mixture([numbered_windows((30, 30)), numbered_windows((7,))], [1, 1], length=20)
    stock = DataLoader(BatchWrapper(mixture), 8, sampler=Sampler(mixture), collate_fn=dict)
    loader = Loader(mixture, 8, shuffle=True)
    assert [plain(list(stock)) for _ in range(3)] == [plain(list(loader)) for _ in range(3)]
