import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.data import RandomSampler

from robowin import Loader
from tests.support.loading import flat, plain

lightning = pytest.importorskip("lightning.pytorch")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning.*")]

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained = []
        self.validated = []

    def training_step(self, batch):
        self.trained.append(batch.tolist())
        return self.weight * batch.sum()

    def validation_step(self, batch):
        self.validated.append(batch.tolist())

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def make_shuffled():
    return Loader(range(12), 4, shuffle=True)


def make_sampled():
    return Loader(range(12), 4, sampler=RandomSampler(range(12), generator=torch.Generator().manual_seed(1)))


def fit(loader, validates, checkpoint=None, saver=None, **options):
    model = Recorder()
    trainer = lightning.Trainer(callbacks=saver, enable_checkpointing=bool(saver), **QUIET, **options)
    trainer.fit(model, loader, Loader(range(5), 2) if validates else None, ckpt_path=checkpoint)
    return model


CHECKPOINTS = {
    "each step": {"every_n_train_steps": 1},
    "epoch end": {"save_on_train_epoch_end": True},
    "validation end": {"save_on_train_epoch_end": False},
}
LIMITS = {
    "epochs": {"max_epochs": 3},
    "steps": {"max_steps": 9},
    "short epochs": {"max_epochs": 3, "limit_train_batches": 2},
    "epochs of one step": {"max_epochs": 3, "limit_train_batches": 1},
    "frequent validation": {"max_epochs": 3, "val_check_interval": 2},
    "reloading": {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1},
}
RUNS = [
    pytest.param(CHECKPOINTS[kind], LIMITS[limit], validates, make, id=f"{kind}-{limit}-{validates}-{make.__name__}")
    for kind in CHECKPOINTS
    for limit in LIMITS
    for validates in (False, True)
    for make in (make_shuffled, make_sampled)
    if validates or "validation" not in kind + limit
    if make is make_shuffled or limit == "epochs"
]


@pytest.mark.parametrize(("saving", "limits", "validates", "make"), RUNS)
def test_every_checkpoint_continues_with_the_uninterrupted_runs_batches(tmp_path, saving, limits, validates, make):
    saver = lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    whole = fit(make(), validates, saver=saver, **limits).trained
    assert whole == [batch for epoch in plain([make()] * 3) for batch in epoch[: limits.get("limit_train_batches")]]
    steps = {path: torch.load(path)["global_step"] for path in tmp_path.iterdir()}
    assert len(steps) >= 3
    resumed = {step: fit(make(), validates, path, **limits).trained for path, step in steps.items()}
    assert resumed == {step: whole[step:] for step in steps.values()}


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("kind", ["each step", "epoch end"])
def test_checkpoints_of_a_run_that_was_resumed_at_an_epochs_end_continue_too(tmp_path, validates, kind):
    def run(folder, saving, checkpoint):
        saver = lightning.callbacks.ModelCheckpoint(tmp_path / folder, "{step}", save_top_k=-1, **CHECKPOINTS[saving])
        return fit(make_shuffled(), validates, checkpoint, saver, max_steps=12).trained

    whole = run("first", "epoch end", None)
    assert run("second", kind, tmp_path / "first/step=3.ckpt") == whole[3:]
    steps = {path: torch.load(path)["global_step"] for path in (tmp_path / "second").iterdir()}
    assert len(steps) >= 3
    resumed = {step: fit(make_shuffled(), validates, path, max_steps=12).trained for path, step in steps.items()}
    assert resumed == {step: whole[step:] for step in steps.values()}


def test_a_loader_validates_and_predicts():
    assert fit(make_shuffled(), True, max_epochs=2).validated == [[0, 1], [2, 3]] + [[0, 1], [2, 3], [4]] * 2
    model = Recorder()
    trainer = lightning.Trainer(enable_checkpointing=False, **QUIET)
    loader = Loader(range(5), 2)
    trainer.validate(model, loader, verbose=False)
    assert flat(model.validated) == flat(trainer.predict(model, loader)) == [0, 1, 2, 3, 4]


def test_worker_processes_last_through_lightnings_epochs():
    loader = Loader(range(2), collate_fn=get_process_id, num_workers=1, workers="process")
    with loader:
        assert len(set(fit(loader, False, max_epochs=3).trained)) == 1


def get_process_id(samples):
    return torch.tensor(os.getpid())


TWO_RANKS = """
import json, lightning, torch, torchmetrics, robowin
from robowin.io.system import count_local_ranks

class Mean(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.mean = torchmetrics.MeanMetric()

    def validation_step(self, batch):
        self.mean.update(batch.float().mean(), weight=len(batch))
        self.log("mean", self.mean)
        self.log("ranks", float(count_local_ranks()), reduce_fx="min", sync_dist=True)

trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False, enable_progress_bar=False)
(result,) = trainer.validate(Mean(), robowin.Loader(range(9), 2, shuffle=True, even_batches=False), verbose=False)
if trainer.is_global_zero:
    print(json.dumps(result))
"""


def test_two_ranks_of_lightnings_launcher_know_each_other_and_validate_exactly(tmp_path):
    (tmp_path / "validate.py").write_text(TWO_RANKS)
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    output = subprocess.check_output([sys.executable, "validate.py"], cwd=tmp_path, env=loopback, timeout=100)
    assert json.loads(output.splitlines()[-1]) == {"mean": 4, "ranks": 2}
