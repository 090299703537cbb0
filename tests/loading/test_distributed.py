import json
import os
import subprocess
import sys

import pytest

from robowin import Loader
from tests.support.loading import Counting, flat, numbered_windows

RANK_SCRIPT = """
import json, sys
import torch
from torch import distributed
from robowin import Loader

def make():
    return Loader(range(21), 4, shuffle=True, num_workers=2)

loader = make()
distributed.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
batches, states = [], []
for batch in loader:
    distributed.all_reduce(torch.ones(1))  # This hangs if one rank has more batches.
    batches.append(batch.tolist())
    states.append(loader.state_dict())
distributed.broadcast_object_list(states)
resumed = make()
resumed.load_state_dict(states[0])
print(json.dumps([batches, [batch.tolist() for batch in resumed]]))
distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_gloo_ranks_share_an_epoch_and_resume_from_one_state(tmp_path):
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-c", RANK_SCRIPT, (tmp_path / "meeting").as_uri()]
    ranks = [subprocess.Popen([*command, rank], env=loopback, stdout=subprocess.PIPE) for rank in "01"]
    try:
        outputs = [rank.communicate(timeout=90)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    (first, first_resumed), (second, second_resumed) = (json.loads(text.splitlines()[-1]) for text in outputs)
    assert list(map(len, first)) == list(map(len, second)) == [4, 4, 3]
    assert set(flat(first + second)) == set(range(21))
    assert (first_resumed, second_resumed) == (first[1:], second[1:])


@pytest.mark.parametrize("world_size", [1, 3, 7, 23])
@pytest.mark.parametrize("shuffle", [False, True, "pool"])
def test_without_even_batches_each_sample_comes_exactly_once(world_size, shuffle):
    options = {"shuffle": shuffle, "world_size": world_size, "even_batches": False}
    loaders = [Loader(numbered_windows(), 3, rank=rank, **options) for rank in range(world_size)]
    shares = [[batch["state"][:, 0, 0] for batch in loader] for loader in loaders]
    assert sorted(flat(flat(shares))) == list(range(20))
    assert list(map(len, shares)) == list(map(len, loaders))


def test_without_even_batches_a_stream_repeats_nothing():
    shares = [flat(Loader(Counting(7), 2, rank=rank, world_size=3, even_batches=False)) for rank in range(3)]
    assert shares == [[0, 3, 6], [1, 4], [2, 5]]


@pytest.mark.parametrize("options", [{"drop_last": True}, {"sampler": [0]}])
def test_uneven_batches_are_refused_where_they_cannot_apply(options):
    with pytest.raises(ValueError, match="even_batches=False"):
        Loader(range(4), even_batches=False, **options)
