"""Batches on their way out of worker processes, whose large tensors lie in memory that is used again."""

import copy
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchvision import tv_tensors

from robowin import Loader, WindowDataset, open_table
from robowin.io.buffers import can_share

ROWS = np.arange(48)
WIDTH = 150_000

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_share(), reason="needs Linux's memfd")]


@pytest.fixture(scope="module")
def dataset():
    wide = ROWS.astype(np.float32)[:, None].repeat(WIDTH, axis=1)
    return WindowDataset(open_table({"episode_index": 0 * ROWS, "frame_index": ROWS, "wide": wide, "text": ["a"] * 48}))


def forked(dataset, batch_size=2, **options):
    return DataLoader(dataset, batch_size, num_workers=1, multiprocessing_context="fork", **options)


def is_intact(batch):
    return bool((batch["wide"].reshape(-1, WIDTH) == batch["frame_index"].reshape(-1, 1)).all())


def file_behind(tensor):
    with open("/proc/self/maps") as maps:
        return next(line.split()[4] for line in maps if int(line.split("-")[0], 16) == tensor.data_ptr())


@pytest.mark.parametrize("batch_size", [None, 8])
def test_workers_deliver_plain_dicts_of_writable_tensors(dataset, batch_size):
    inline = next(iter(DataLoader(dataset, batch_size)))
    sent = next(iter(forked(dataset, batch_size)))
    assert type(sent) is dict and list(sent) == list(inline)
    assert sent.pop("text") == inline.pop("text")
    torch.testing.assert_close(sent, inline, rtol=0, atol=0)
    assert all(sent[key].add_(1).sum() > inline[key].sum() for key in ("frame_index", "wide"))


def test_memory_is_used_again_once_a_batch_is_dropped(dataset):
    assert len({file_behind(batch["wide"]) for batch in forked(dataset)}) <= 6


@pytest.mark.parametrize("open_loader", [forked, lambda data: Loader(data, 2, num_workers=1, workers="process")])
def test_a_view_that_is_kept_is_never_overwritten(dataset, open_loader):
    kept = [batch["wide"].numpy()[1, 0, -1:] for batch in open_loader(dataset)]
    assert np.concatenate(kept).tolist() == ROWS[1::2].tolist()


def test_a_batch_that_only_a_forked_child_keeps_is_never_overwritten(dataset):
    context = multiprocessing.get_context("fork")
    batches = iter(forked(dataset))
    batch = next(batches)
    finished = context.Event()
    child = context.Process(
        target=lambda: os._exit(int(not (finished.wait(60) and not batch["wide"].numpy()[0].any())))
    )
    child.start()
    batch = None
    assert all(map(is_intact, batches))
    finished.set()
    child.join()
    assert child.exitcode == 0


def two_views(samples):
    first = default_collate(samples)
    first["wide"].zero_()
    second = default_collate(samples)
    return second, pickle.loads(pickle.dumps(second)), copy.deepcopy(second), second["wide"].zero_().sum()


def test_collating_and_copying_in_a_worker_alias_nothing(dataset):
    for _, unpickled, copied, _ in islice(forked(dataset, collate_fn=two_views), 3):
        assert is_intact(unpickled) and is_intact(copied)


def transposed(samples):
    batch = default_collate(samples)
    batch["wide"] = batch["wide"].mT.transpose(0, 1)
    return batch


def test_a_rearranged_batch_arrives_rearranged(dataset):
    assert next(iter(forked(dataset, collate_fn=transposed)))["wide"][-1].tolist() == [[0], [1]]


def test_a_spawned_worker_shares_memory_too(dataset):
    loader = DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn")
    assert all(map(is_intact, list(loader)))


def test_single_samples_take_the_quick_way_too(dataset):
    assert not next(iter(forked(dataset, None)))["frame_index"].is_shared()


def channels_last(samples):
    batch = default_collate(samples)
    batch["wide"] = batch["wide"].reshape(2, 3, 200, 250).contiguous(memory_format=torch.channels_last)
    return batch


def test_a_chosen_memory_format_is_kept(dataset):
    batch = next(iter(forked(dataset, collate_fn=channels_last)))
    assert batch["wide"].is_contiguous(memory_format=torch.channels_last) and is_intact(batch)


WITHOUT_PRIVATE_NAMES = """
import sys, torch.utils.data
table = torch.utils.data._utils.collate.default_collate_fn_map
before = dict(table)
if sys.argv[1] == "gone":
    sys.modules["torch.utils.data._utils.collate"] = None
import robowin
dataset = robowin.WindowDataset(robowin.open_table({"episode_index": [0, 0], "frame_index": [0, 1], "x": [5, 6]}))
for loader in torch.utils.data.DataLoader(dataset, 2, num_workers=1), robowin.Loader(dataset, 2, workers="process"):
    assert next(iter(loader))["x"].tolist() == [[5], [6]]
assert table == before
"""


@pytest.mark.parametrize("module", ["there", "gone"])
def test_torchs_private_collate_module_is_neither_needed_nor_changed(module):
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES, module], check=True, timeout=120)


WITH_LITTLE_SHARED_MEMORY = """
import numpy as np, torch, robowin

rows = np.arange(8)
wide = rows.astype(np.float32)[:, None].repeat(5_000_000, axis=1)
table = robowin.open_table({"episode_index": 0 * rows, "frame_index": rows, "wide": wide})
for adapter in [
    lambda sample: (sample["wide"], sample["frame_index"]),
    lambda sample: {"observation": {"cameras": [sample["wide"]]}},
    lambda sample: [sample["wide"].bfloat16().expand(2, -1)],
]:
    dataset = robowin.WindowDataset(table, adapter=adapter)
    for data in dataset, dataset[:]:
        sent = list(robowin.Loader(data, 4, num_workers=1, workers="process"))
        torch.testing.assert_close(sent, list(robowin.Loader(data, 4)), rtol=0, atol=0)
"""


def test_tuples_and_nested_samples_need_no_more_than_dockers_shared_memory():
    private = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    subprocess.run([*private, sys.executable, "-c", WITH_LITTLE_SHARED_MEMORY], check=True, timeout=120)


def make_unusual_tensors(samples):
    values = torch.arange(600_000.0).reshape(2, 3, 250, 400)
    return (
        values.contiguous(memory_format=torch.channels_last),
        values.bfloat16()[1],
        tv_tensors.Image(values),
        torch.eye(3).to_sparse(),
        torch.empty(0, 2).bfloat16(),
        torch.ones(2, requires_grad=True),
    )


def test_a_loaders_workers_send_any_kind_of_tensor_as_it_is():
    (sent,) = Loader(range(1), collate_fn=make_unusual_tensors, num_workers=1, workers="process")
    torch.testing.assert_close(sent, make_unusual_tensors([]), rtol=0, atol=0, check_stride=True)
    assert type(sent[2]) is tv_tensors.Image
    assert sent[5].requires_grad
