"""From recordings to a policy's actions: the resize in a checkpoint, and the control loop of docs/robot.md."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

pytest.importorskip("lerobot")  # Before the imports from test modules that skip without it.

from robowin import LeRobotDataset, open_table, write_lerobot
from tests.cli.test_curate import FPS, as_columns, demonstrate
from tests.lerobot.test_training import ACT, COMMON, DIFFUSION, flags, no_help_texts, resume, train  # noqa: F401
from tests.support.commands import run
from tests.support.lerobot_folders import ACTION, CAMERA, STATE, write_folder

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/robot.md"
CONTROL_LOOP = re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
JOINTS = ["shoulder", "elbow", "wrist", "gripper"]
ON_THE_ROBOT = f"""
import sys
sys.modules["robowin"] = None
{CONTROL_LOOP}
recorded = np.load("recorded.npz")
np.save("commands.npy", [act(*frame, "reach") for frame in zip(recorded["pictures"], recorded["joints"])])
"""


def record(name, episodes, order):
    """Write the episodes with their joints in this `order`, and a camera that sees a bar move with the shoulder."""
    columns = as_columns([episode[:, order] for episode in episodes])
    edges = 8 + 48 * np.concatenate(episodes)[:, 0]
    is_lit = np.abs(np.arange(80) - edges[:, None]) < 6
    columns[CAMERA] = np.broadcast_to(is_lit[:, None, :, None] * np.uint8([250, 120, 30]), (len(edges), 64, 80, 3))
    names = [JOINTS[place] for place in order]
    write_lerobot(open_table(columns), name, fps=FPS, dimension_names={STATE: names, ACTION: names})


def test_untidy_recordings_are_found_cleaned_merged_trained_on_and_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    monday = [demonstrate(rng, 60, (12, 8)) for _ in range(5)]
    tuesday = [demonstrate(rng, 60, (12, 8)) for _ in range(5)]
    monday[1] = monday[1][:20]
    tuesday[2][40, 1] += 0.5
    record("monday", monday, [0, 1, 2, 3])
    record("tuesday", tuesday, [3, 1, 0, 2])

    command = shlex.split(run("episodes", "monday", "tuesday").out.splitlines()[-1])
    assert command[1:] == ["convert", "monday", "tuesday", "curated", "--drop-episodes", "1,7"]
    assert run(*command[1:], "--trim-idle").status == 0
    assert run("episodes", "curated").out.endswith("Flagged 0 of 8 episodes.\n")
    assert all(50 <= length <= 62 for length in open_table("curated").episodes.lengths)

    options = flags("dataset.repo_id=curated output_dir=outputs/reach save_checkpoint=true image-size=32x48")
    assert not run("train", *COMMON, *ACT, *options).status

    # The robot has no robowin. It is shown an episode of the second recording, as its camera stored it.
    frames = LeRobotDataset("curated", episodes=[4], return_uint8=True).get_batch(range(8, 20))
    assert np.isin(frames[STATE][:, 0], tuesday[0][:, 0].astype(np.float32)).all()  # The shoulder is first again.
    np.savez("recorded.npz", pictures=frames[CAMERA].permute(0, 2, 3, 1), joints=frames[STATE])
    subprocess.run([sys.executable, "-c", ON_THE_ROBOT], check=True, timeout=600)
    commands = torch.from_numpy(np.load("commands.npy"))

    loaded = {}
    exec(CONTROL_LOOP, loaded)
    loaded["preprocessor"].steps = [step for step in loaded["preprocessor"].steps if not hasattr(step, "image_hw")]

    def predict(**options):
        """The three chunks of four actions that the policy gives for the dataset's own samples."""
        batch = LeRobotDataset("curated", episodes=[4], **options).get_batch([8, 12, 16])
        chunks = loaded["policy"].predict_action_chunk(loaded["preprocessor"](batch))
        return loaded["postprocessor"](chunks).flatten(0, 1)

    error = (commands - predict(image_size=(32, 48))).abs().max()
    assert commands.shape == (12, 4) and error < 0.002
    assert (commands - predict()).abs().max() > 10 * error


def list_resizes(checkpoint):
    steps = json.loads((checkpoint / "pretrained_model/policy_preprocessor.json").read_bytes())["steps"]
    return [step["config"] for step in steps if step["registry_name"] == "lawam_resize_images"]


def test_the_resize_changes_no_loss_and_is_saved_once(train, tmp_path):  # noqa: F811
    pytest.importorskip("diffusers")
    root = write_folder(tmp_path / "data")
    common = flags("image-size=40x56 dataset.image_transforms.enable=true")
    whole = train(root, *common, "--save_checkpoint=true", "--save_freq=2", policy=DIFFUSION)
    with patch("robowin.lerobot.trainer_checkpoint.add_resize"):
        assert train(root, *common, policy=DIFFUSION, output="plain").losses == whole.losses
    parent = tmp_path / "output/checkpoints/000002"
    assert resume(parent, "--steps=4").losses[0] == whole.losses[2]
    assert list_resizes(tmp_path / "output/checkpoints/000004") == [{"image_features": [CAMERA], "image_hw": [40, 56]}]


def test_a_fine_tuned_policy_resizes_to_its_new_size(train, tmp_path):  # noqa: F811
    root = write_folder(tmp_path / "data")
    saving = flags("save_checkpoint=true steps=1")
    train(root, *saving, "--image-size=40x56")
    parent = f"--policy.path={tmp_path}/output/checkpoints/last/pretrained_model"
    train(root, *saving, "--image-size=64", policy=[parent], output="tuned")
    assert list_resizes(tmp_path / "tuned/checkpoints/last") == [{"image_features": [CAMERA], "image_hw": [64, 64]}]


def load_resize(cameras, size, depth_keys=()):
    """The step that a policy with these `cameras` would load, by LeRobot's class."""
    from lerobot.processor import ProcessorStepRegistry

    from robowin.lerobot.trainer_checkpoint import add_resize

    config = SimpleNamespace(rename_map={}, policy=SimpleNamespace(type="act", input_features=cameras))
    meta = SimpleNamespace(camera_keys=list(cameras), depth_keys=depth_keys, shapes=cameras)
    preprocessor = SimpleNamespace(steps=[])
    add_resize(preprocessor, config, meta, size)
    (step,) = preprocessor.steps
    return ProcessorStepRegistry.get(step._registry_name)(**step.get_config())


def test_windows_are_resized_and_masks_and_depth_are_left_alone():
    depth = "observation.images.depth"
    with pytest.warns(UserWarning, match=rf"will not resize \['{depth}'\].*robowin.Resize\(4, 6\)"):
        step = load_resize({CAMERA: (4, 6, 3), depth: (4, 6, 1)}, (4, 6), [depth])
    others = {depth: torch.full((1, 2, 1, 4, 6), 900.0), f"{CAMERA}_is_pad": torch.zeros(1, 2, dtype=bool)}
    seen = step.observation({CAMERA: torch.rand(1, 2, 3, 8, 12), **others})
    assert seen[CAMERA].shape == (1, 2, 3, 4, 6) and all(seen[key].equal(others[key]) for key in others)


@pytest.mark.parametrize("size", [(96, 96), (224, 224), (240, 320)])
def test_on_real_footage_lerobots_resize_is_within_a_level_of_trainings(public_data, size):
    whole = LeRobotDataset(public_data / "g1-v30", cache=False)
    resized = LeRobotDataset(public_data / "g1-v30", image_size=size, cache=False)
    (camera,) = whole.meta.camera_keys
    step = load_resize({camera: (*size, 3)}, size)
    indices = np.linspace(0, len(whole) - 1, 100).astype(int).reshape(10, 10)
    differences = [step.observation(whole.get_batch(ten))[camera] - resized.get_batch(ten)[camera] for ten in indices]
    levels = 255 * torch.cat(differences).abs()
    print(f"{size}: mean {levels.mean():.2f}, largest {levels.max():.2f}")
    assert levels.mean() < 0.3 and levels.max() < 1.01
