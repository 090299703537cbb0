import json
import os
import subprocess
import sys

import pytest

from tests.support.loading import flat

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
