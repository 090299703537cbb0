"""`robowin train --policy.path`, which starts from the cameras and the image size of a checkpoint."""

import json
import shutil
from types import SimpleNamespace

import pytest

pytest.importorskip("lerobot")  # Before the imports from test modules that skip without it.

from robowin.lerobot.trainer_options import FILE_NAME, ReadingOptions, _load_options
from tests.lerobot.test_training import no_help_texts, train  # noqa: F401
from tests.support.lerobot_folders import CAMERA, EPISODES_FILE, edited_info, edited_rows, write_folder

WRIST = "observation.images.wrist"
SAVING = ["--save_checkpoint=true", "--steps=1"]


@pytest.mark.slow
def test_fine_tuning_trains_on_what_its_config_states(train, tmp_path):  # noqa: F811
    root = write_folder(tmp_path / "data")
    shutil.copytree(root / "videos" / CAMERA, root / "videos" / WRIST)
    with edited_info(root) as info:
        info["features"][WRIST] = info["features"][CAMERA]
        info["features"]["mic"] = {"dtype": "audio", "shape": [1]}
    with edited_rows(root / EPISODES_FILE) as rows:
        for row in rows:
            row |= {name.replace(CAMERA, WRIST): value for name, value in row.items()}
    train(root, *SAVING, "--cameras=top", "--image-size=40x56")
    parent = tmp_path / "output/checkpoints/000001/pretrained_model"

    def fine_tune(*flags):
        batch = train(root, *SAVING, *flags, policy=[f"--policy.path={parent}"], output="tuned").batches[0]
        config = json.loads((tmp_path / "tuned/checkpoints/000001/pretrained_model/config.json").read_bytes())
        stated = {name: each["shape"] for name, each in config["input_features"].items() if each["type"] == "VISUAL"}
        assert stated == {name: list(batch[name].shape[1:]) for name in (CAMERA, WRIST) if name in batch}
        return stated

    assert fine_tune() == {CAMERA: [3, 40, 56]}
    assert fine_tune("--cameras=wrist", "--image-size=64") == {WRIST: [3, 64, 64]}
    # Fine-tuning with lerobot-train hands on the resize, and not the options.
    (parent / FILE_NAME).unlink()
    assert fine_tune("--cameras=top") == {CAMERA: [3, 40, 56]}
    preprocessor = json.loads((parent / "policy_preprocessor.json").read_bytes())
    preprocessor["steps"] = [step for step in preprocessor["steps"] if "image_hw" not in step["config"]]
    (parent / "policy_preprocessor.json").write_text(json.dumps(preprocessor))
    with pytest.warns(UserWarning, match=r"states the shape \[3, 40, 56\]"):
        assert fine_tune("--cameras=top") == {CAMERA: [3, 32, 48]}


def test_a_policy_on_the_hub_passes_on_only_what_shaped_it(tmp_path, monkeypatch):
    ReadingOptions(cache="off", cameras=["top"], image_size=[8, 8], on_damage="skip").save(tmp_path)
    files = {("me/policy", FILE_NAME, "v1"): tmp_path / FILE_NAME}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name, revision: files[repo, name, revision])
    policy = SimpleNamespace(pretrained_path="me/policy", pretrained_revision="v1")
    config = SimpleNamespace(checkpoint_path=None, trainable_config=policy, rename_map={})
    assert _load_options(config, {}) == ReadingOptions(cameras=["top"], image_size=[8, 8])
