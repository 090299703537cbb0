"""`robowin train` beside `lerobot-train`. Runs share this process, except those of the launchers."""

import json
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import pytest

from robowin import Augment, DatasetError
from robowin.lerobot.trainer import main
from tests.support.lance_folders import convert
from tests.support.lerobot_folders import ACTION, CAMERA, STATE, edited_info, video_name, write_folder
from tests.support.servers import s3_server
from tests.support.video_files import shown_numbers

trainer = pytest.importorskip("lerobot.scripts.lerobot_train")
load_file = pytest.importorskip("safetensors.numpy").load_file
pytestmark = pytest.mark.slow

LENGTHS = (5, 7, 4, 6, 5, 4)
GAPS = (2, 3, 6, 11, 40, 41)  # Even and odd as 0 to 5 are, so the tasks are the same.


def flags(text):
    return [f"--{flag}" for flag in text.split()]


COMMON = flags(
    "dataset.repo_id=local/test policy.device=cpu policy.push_to_hub=false policy.pretrained_backbone_weights=null "
    "steps=3 batch_size=4 log_freq=1 num_workers=0 save_checkpoint=false trackio.enable=false"
)
ACT = flags(
    "policy.type=act policy.chunk_size=4 policy.n_action_steps=4 policy.dim_model=32 policy.n_heads=2 "
    "policy.dim_feedforward=64 policy.n_encoder_layers=1 policy.n_vae_encoder_layers=1"
)
DIFFUSION = flags(
    "policy.type=diffusion policy.n_obs_steps=2 policy.horizon=4 policy.n_action_steps=2 policy.down_dims=[16,32] "
    "policy.drop_n_last_frames=1 policy.diffusion_step_embed_dim=16 policy.spatial_softmax_num_keypoints=4"
)
SPLIT = flags("dataset.eval_split=0.3 eval_steps=2")


@dataclass
class Run:
    """What the trainer saw and computed, in training and in evaluation."""

    losses: list = field(default_factory=list)
    batches: list = field(default_factory=list)
    datasets: tuple = ()

    def frames(self):
        return [shown_numbers(batch[CAMERA]) for batch in self.batches]


def run_stock(argv):
    with patch.object(sys, "argv", ["lerobot-train", *argv]):
        trainer.main()


def record(start, argv):
    run = Run()
    make_policy = trainer.make_policy
    make_loaders = trainer.make_dataloaders
    preprocess = trainer._preprocess_dataset_batch

    def watched_policy(**arguments):
        policy = make_policy(**arguments)
        policy.register_forward_hook(lambda _policy, _batch, output: run.losses.append(output[0].item()))
        return policy

    def watched_loaders(config, train, held_out, *rest):
        run.datasets = (train, held_out)
        return make_loaders(config, train, held_out, *rest)

    def watched_batch(batch, *rest):
        run.batches.append(dict(batch))
        return preprocess(batch, *rest)

    watched = {"make_dataloaders": watched_loaders, "_preprocess_dataset_batch": watched_batch}
    with patch.multiple(trainer, make_policy=watched_policy, **watched):
        start(argv)
    return run


@pytest.fixture(autouse=True)
def no_help_texts(monkeypatch):
    """LeRobot's parser spends most of a short run searching source files for the help of its flags."""
    from draccus.wrappers import docstring

    monkeypatch.setattr(docstring, "get_attribute_docstring", lambda *_: docstring.AttributeDocString())


@pytest.fixture
def train(tmp_path):
    def train(root, *more, policy=ACT, start=main, output="output"):
        shutil.rmtree(tmp_path / output, ignore_errors=True)
        return record(start, [*COMMON, *policy, f"--dataset.root={root}", f"--output_dir={tmp_path / output}", *more])

    yield train
    shutil.rmtree(tmp_path)  # A checkpoint takes over 100 MB.


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("plain"), lengths=LENGTHS)


@pytest.mark.skipif(not find_spec("lance"), reason="needs pylance")
def test_lance_storage_trains_like_the_dataset_that_it_was_converted_from(train, plain, tmp_path):
    losses = train(convert(plain, tmp_path / "lance"), *SPLIT).losses
    assert len(set(losses)) > 3
    assert losses == train(plain, *SPLIT).losses


def resume(checkpoint, *more, start=main):
    return record(start, [f"--config_path={checkpoint}/pretrained_model/train_config.json", "--resume=true", *more])


def test_act_losses_equal_the_stock_trainers_with_a_split_workers_and_a_resume(train, plain, tmp_path):
    common = [*SPLIT, "--steps=7", "--max_eval_samples=6"]
    stock = train(plain, *common, start=run_stock)
    ours = train(plain, *common, "--save_checkpoint=true", "--save_freq=4")
    assert len(set(stock.losses)) == 7 + 3 * 2
    assert ours.losses == stock.losses
    assert train(plain, *common, "--num_workers=1", output="workers").losses == stock.losses
    checkpoint = tmp_path / "output/checkpoints/000004"
    after_step_4 = stock.losses[4 + 2 * 2 :]
    assert resume(checkpoint, "--save_checkpoint=false").losses == after_step_4
    assert resume(checkpoint, "--save_checkpoint=false", start=run_stock).losses == after_step_4


def test_diffusion_losses_equal_the_stock_trainers_with_augmentation(train, plain):
    pytest.importorskip("diffusers")
    common = [*SPLIT, "--dataset.image_transforms.enable=true"]
    stock = train(plain, *common, policy=DIFFUSION, start=run_stock)
    ours = train(plain, *common, "--augment=lerobot", policy=DIFFUSION)
    assert ours.batches[0][CAMERA].shape == (4, 2, 3, 32, 48)
    assert ours.losses == stock.losses


@pytest.mark.parametrize("order", [[], ["--shuffle=pool", "--pool-size=8"]], ids=["uniform", "pool"])
def test_an_augmented_run_resumes_exactly_with_other_workers(train, plain, tmp_path, order):
    saving = flags("dataset.image_transforms.enable=true steps=11 save_checkpoint=true save_freq=6")
    whole = train(plain, *saving, *order)
    assert whole.datasets[0].image_transforms == Augment()
    pictures = {}
    for batch in whole.batches:
        for index, picture in zip(batch["index"].tolist(), batch[CAMERA], strict=True):
            pictures.setdefault(index, []).append(picture)
    repeated = [seen for seen in pictures.values() if len(seen) == 2]
    assert len(pictures) == sum(LENGTHS) and len(repeated) == 12
    assert sum(first.equal(second) for first, second in repeated) == 0
    workers = flags("num_workers=2 dataloader_multiprocessing_context=fork save_checkpoint=false")
    assert resume(tmp_path / "output/checkpoints/000006", *workers).losses == whole.losses[6:]


@pytest.mark.parametrize("given_in", ["flag", "file"])
def test_no_secret_reaches_a_log_or_a_checkpoint(plain, tmp_path, capfd, monkeypatch, given_in):
    pytest.importorskip("moto")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    command_lines = []
    monkeypatch.setattr(trainer, "make_trackio_logger", lambda config: command_lines.append(" ".join(sys.argv)))
    with s3_server() as server:
        secrets = {"key": "AKIAHUSHHUSH", "secret": "hush/hush", "token": "hushed"}
        options = {"endpoint_url": server.url, **secrets}
        given = ["--dataset.storage_options", json.dumps(options | {"use_ssl": False})]
        (tmp_path / "run.json").write_text(json.dumps({"dataset": {"storage_options": options}}))
        first = given if given_in == "flag" else [f"--config_path={tmp_path / 'run.json'}"]
        location = [f"--dataset.repo_id={server.upload(plain, 'secrets')}", f"--output_dir={tmp_path / 'output'}"]
        whole = record(main, [*COMMON, *ACT, *location, *first, *flags("save_checkpoint=true save_freq=2")])
        checkpoint = tmp_path / "output/checkpoints/000002"
        assert resume(checkpoint, *given, "--save_checkpoint=false").losses == whole.losses[2:]
    log = "".join([*capfd.readouterr(), *command_lines])
    assert server.url in log and "['key', 'secret', 'token'" in log and "hush" not in log.lower()
    saved = json.loads((checkpoint / "pretrained_model/train_config.json").read_bytes())
    assert saved["dataset"]["storage_options"] == {"endpoint_url": server.url}
    written = [path for path in (tmp_path / "output").rglob("*") if path.is_file() and path.suffix != ".safetensors"]
    assert written and not any(b"hush" in path.read_bytes().lower() for path in written)
    shutil.rmtree(tmp_path / "output")


@pytest.mark.parametrize(
    "flag",
    [
        "--dataset.root=s3://me:hush@bucket/cups",
        "--dataset.storage_options={secret: hush",
        "--dataset.storage_options=hush",
    ],
)
def test_an_error_does_not_quote_a_secret(flag):
    with pytest.raises(ValueError, match=flag.partition("=")[0]) as raised:
        main([flag])
    assert "hush" not in str(raised.value) and raised.value.__context__ is None


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_gaps_with_a_split_train_as_the_same_episodes_without_gaps(train, plain, tmp_path, version):
    gapped = write_folder(tmp_path / "gapped", version, lengths=LENGTHS, ids=GAPS)
    stock = train(plain, *SPLIT, "--dataset.episodes=[4,0,1,2,5,3]", "--dataset.exclude_episodes=[1]", start=run_stock)
    ours = train(gapped, *SPLIT, "--dataset.episodes=[40,2,3,6,41,11]", "--dataset.exclude_episodes=[3]")
    assert [dataset.table.episodes.ids.tolist() for dataset in ours.datasets] == [[2, 40, 41], [6, 11]]
    assert ours.frames() == stock.frames()
    for key in (STATE, ACTION, "episode_index", "index"):
        assert [batch[key].tolist() for batch in ours.batches] == [batch[key].tolist() for batch in stock.batches]
    # Before v3.0 each episode is a video of its own, with slightly other pixels.
    assert ours.losses == (stock.losses if version == "v3.0" else pytest.approx(stock.losses, rel=0.01))


def test_our_options_shape_the_policy_and_survive_a_resume(train, tmp_path):
    root = write_folder(tmp_path / "worn", "v2.1", lengths=LENGTHS, ids=GAPS)
    with edited_info(root) as info:
        info["features"]["observation.images.lost"] = dict(info["features"][CAMERA])
        info["features"][CAMERA]["names"] = None
    (root / video_name("v2.1", 6)).write_bytes(b"")
    options = ["--cameras=top", "--image-size", "40x56", "--on-damage=skip", f"--cache={tmp_path / 'frames'}"]
    saving = flags("save_checkpoint=true save_freq=2 steps=4 dataset.exclude_episodes=[40]")
    with pytest.warns(UserWarning, match="Left out 1 damaged"):
        whole = train(root, *options, *saving)
    meta = whole.datasets[0].meta
    assert (meta.total_episodes, meta.total_frames, meta.camera_keys) == (5, sum(LENGTHS) - 4, [CAMERA])
    assert whole.datasets[0].table.episodes.ids.tolist() == [2, 3, 11, 41]
    assert any((tmp_path / "frames").iterdir())

    checkpoint = tmp_path / "output/checkpoints/000002"
    saved = json.loads((checkpoint / "pretrained_model/train_config.json").read_bytes())
    assert (saved["dataset"]["episodes"], saved["dataset"]["exclude_episodes"]) == (None, [40])
    shapes = {name: feature["shape"] for name, feature in saved["policy"]["input_features"].items()}
    assert shapes == {STATE: [2], CAMERA: [3, 40, 56]}
    with pytest.warns(UserWarning, match="Left out 1 damaged"):
        resumed = resume(checkpoint, "--save_checkpoint=false", "--cache=off")
    assert resumed.losses == whole.losses[2:]
    assert resumed.datasets[0].cache_info().size_bytes == 0

    (checkpoint / "pretrained_model/robowin.json").write_text('{"version": 3}')
    with pytest.raises(ValueError, match=r"robowin\.json.*version 3"):
        resume(checkpoint)
    with pytest.raises(DatasetError, match=r"(?s)episode_000006\.mp4.*--on-damage=skip"):
        train(root, "--cameras=top", "--steps=8")


def test_missing_statistics_are_measured_on_the_training_episodes(train, tmp_path):
    root = write_folder(tmp_path / "bare", lengths=LENGTHS)
    (root / "meta/stats.json").unlink()
    train(root, *SPLIT, *flags("steps=1 save_checkpoint=true dataset.use_imagenet_stats=false"))
    stats = load_file(next(tmp_path.glob("output/checkpoints/last/pretrained_model/*_normalizer_*.safetensors")))
    trained_on = np.arange(sum(LENGTHS[:4]))
    assert stats["action.mean"] == pytest.approx([trained_on.mean() + 0.5, -trained_on.mean()])
    assert stats[f"{CAMERA}.std"].shape == (3, 1, 1)


def test_it_trains_on_a_public_dataset_with_drifting_timestamps(train, public_data):
    run = train(public_data / "cr5-v21", "--image-size=48x64", *SPLIT, "--max_eval_samples=4")
    assert sum(dataset.num_frames for dataset in run.datasets) == 530
    assert len(run.losses) == 4 and np.isfinite(run.losses).all()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--dataset.streaming=true", "--dataset.streaming=true reads with LeRobot's own"),
        ("--job.target=a10g-small", "--job.target=a10g-small reads with LeRobot's own"),
        ("--dataset.episodes=[0,9]", r"--dataset.episodes names unknown episodes \[9\]"),
        ("--dataset.exclude_episodes=[0,1,2,3,4,5]", "leave none"),
        ("--cameras=wrist", f"--cameras names 'wrist'.*{CAMERA}"),
        ("--columns=velocity", "velocity"),
        ("--pool-size=64", "--pool-size applies only with --shuffle=pool"),
        ("--augment=lerobot", "--augment applies only with --dataset.image_transforms.enable=true"),
        (f"--columns={STATE},{CAMERA}", "--columns leaves out 'action'"),
    ],
)
def test_flags_that_cannot_work_are_refused_by_name(train, plain, flag, message):
    with pytest.raises(ValueError, match=message):
        train(plain, flag)


def test_score_weighting_is_refused_where_episodes_are_renumbered(train, tmp_path):
    gapped = write_folder(tmp_path / "gapped", lengths=LENGTHS, ids=GAPS)
    with pytest.raises(ValueError, match="rabc finds scores by episode number"):
        train(gapped, *flags("sample_weighting.type=rabc sample_weighting.score_name=a sample_weighting.signal_name=b"))


@pytest.mark.parametrize("change", ["a name is gone", "the factory has another reader", "the factory is not called"])
def test_a_moved_seam_is_reported_and_never_bypassed(train, plain, monkeypatch, change):
    if change == "a name is gone":
        monkeypatch.delattr("lerobot.datasets.factory.load_dataset_metadata")
    elif change == "the factory has another reader":
        stock = trainer.LeRobotDataset("local/test", plain)
        monkeypatch.setattr("lerobot.datasets.factory.make_dataset", lambda config: stock)
    else:
        monkeypatch.setattr(trainer, "train", lambda: None)
    with pytest.raises(ImportError, match=r"under lerobot \d.*pip install \"lerobot\[training\]==0\.7\.1\""):
        train(plain)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_two_ranks_under_torchrun_log_the_stock_trainers_losses(plain, tmp_path):
    gapped = write_folder(tmp_path / "gapped", lengths=LENGTHS, ids=GAPS)
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    stock = launch([*launcher, f"--master-port={free_port()}", "-m", trainer.__name__], plain, tmp_path / "stock")
    ours = launch([*launcher, f"--master-port={free_port()}", "-m", "robowin", "train"], gapped, tmp_path / "ours")
    assert "x 2 dp workers" in ours
    assert len(logged_losses(ours)) == 4
    assert logged_losses(ours) == logged_losses(stock)


def test_it_starts_under_accelerate_launch(tmp_path):
    root = write_folder(tmp_path / "old", "v2.0", lengths=LENGTHS)
    launcher = ["accelerate.commands.launch", "--cpu", "--num_processes=1", "-m", "robowin", "train", "--cache=off"]
    assert len(logged_losses(launch(launcher, root, tmp_path / "output"))) == 4


def launch(command, root, output):
    arguments = [*COMMON, *ACT, *SPLIT, f"--dataset.root={root}", f"--output_dir={output}"]
    done = subprocess.run([sys.executable, "-m", *command, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def logged_losses(log):
    return re.findall(r"(?: loss:|eval_loss=)([\d.]+)", log)
