"""The loaders that `robowin train` builds, without a policy."""

from types import SimpleNamespace
from unittest.mock import patch

from robowin.lerobot.trainer import main

FLAGS = ["--dataset.repo_id=local/data", "--policy.device=cpu", "--policy.push_to_hub=false", "--trackio.enable=false"]


class _Built(Exception):
    """Stops the trainer, and carries what it has built."""


def build_loaders(root, *flags, rank=0, world_size=1, step=0):
    """Return the training dataset, its loader as accelerate shards it, and the evaluation loader.

    With `step`, the loader is where a run that is resumed at that step would be.
    """
    from accelerate.data_loader import prepare_data_loader
    from lerobot.scripts import lerobot_train as trainer

    def build(config):
        train, held_out = make_datasets(config)
        ranks = SimpleNamespace(dp_rank=rank, dp_world_size=world_size, device_type="cpu")
        loader, held_out_loader = trainer.make_dataloaders(config, train, held_out, 0, ranks)
        state = trainer.compute_sampler_state(step, len(loader.sampler), config.batch_size, world_size)
        loader.sampler.load_state_dict(state)
        sharded = prepare_data_loader(loader, num_processes=world_size, process_index=rank)
        sharded.set_epoch(state["epoch"])
        raise _Built(train, sharded, held_out_loader)

    def run_until_built():
        nonlocal make_datasets
        make_datasets = trainer.make_train_eval_datasets
        with patch.object(trainer, "make_train_eval_datasets", build):
            start()

    make_datasets = None
    start = trainer.main
    try:
        with patch.object(trainer, "main", run_until_built):
            main([*FLAGS, f"--dataset.root={root}", *flags])
    except _Built as built:
        return built.args
    raise AssertionError("The trainer made no datasets.")
