"""openpi's own data loader, or its script for `norm_stats.json`, on its pinned LeRobot or on robowin.

Run it in openpi's environment, once for each reader, and compare the rates and the digests of the batches:

    python benchmarks/openpi_loader.py OPENPI_CHECKOUT DATASET --reader lerobot
    ROBOWIN_CACHE=2GB ROBOWIN_IMAGE_SIZE=224 python benchmarks/openpi_loader.py OPENPI_CHECKOUT DATASET --reader follow

It runs a copy of the checkout with the edits of docs/openpi.md. The transforms are those of openpi's LIBERO config with
relative actions, but the prompt becomes its bytes, since the tokenizer is a download. LeRobot needs format v2.1.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import xxhash

IMPORT_EDIT = ("import lerobot.common.datasets.lerobot_dataset as", "import robowin.lerobot.v2 as")
LOADER_END = "generator=generator,\n        )\n"
ORDER_EDIT = (LOADER_END, f"{LOADER_END}        lerobot_dataset.follow_order(self._data_loader)\n")
EDITS = {"lerobot": [], "robowin": [IMPORT_EDIT], "follow": [IMPORT_EDIT, ORDER_EDIT]}
BATCH_SIZE = 32
PROMPT_BYTES = 48


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--reader", choices=EDITS, required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--warmup", type=int, default=4, help="batches before the clock starts")
    parser.add_argument("--batches", type=int, default=40, help="batches that are timed")
    parser.add_argument("--norm-stats", type=Path, metavar="FOLDER", help="run compute_norm_stats.py, and save there")
    options = parser.parse_args()
    os.environ["HF_LEROBOT_HOME"] = str(options.dataset.absolute().parent)
    with tempfile.TemporaryDirectory() as folder:
        copy_with_edits(options.checkout, Path(folder), EDITS[options.reader])
        sys.path[:0] = [folder, str(options.checkout / "packages/openpi-client/src")]
        config = make_config(options)
        if options.norm_stats:
            time_norm_stats(config, options)
        else:
            time_loader(config, options)


def copy_with_edits(checkout, folder, edits):
    shutil.copytree(checkout / "src/openpi", folder / "openpi")
    path = folder / "openpi/training/data_loader.py"
    source = path.read_text()
    for old, new in edits:
        if source.count(old) != 1:
            raise SystemExit(f"This version of openpi does not have {old!r} once.")
        source = source.replace(old, new)
    path.write_text(source)


def encode_prompt(sample):
    text = sample.pop("prompt").encode()[:PROMPT_BYTES].ljust(PROMPT_BYTES, b"\0")
    tokens = np.frombuffer(text, np.uint8).astype(np.int32)
    return sample | {"tokenized_prompt": tokens, "tokenized_prompt_mask": tokens > 0}


def make_config(options):
    from openpi import transforms
    from openpi.policies.libero_policy import LiberoInputs
    from openpi.training import config

    features = json.loads((options.dataset / "meta/info.json").read_bytes())["features"]
    cameras = [name for name, feature in features.items() if feature["dtype"] in ("video", "image")]
    keys = {"observation/image": cameras[0], "observation/wrist_image": cameras[-1]}
    keys |= {"observation/state": "observation.state", "actions": "action", "prompt": "prompt"}
    relative = transforms.DeltaActions(transforms.make_bool_mask(6, -1))
    for_model = [transforms.ResizeImages(224, 224), encode_prompt, transforms.PadStatesAndActions(32)]
    data = config.SimpleDataConfig(
        repo_id=options.dataset.name,
        base_config=config.DataConfig(
            repack_transforms=transforms.Group(inputs=[transforms.RepackTransform(keys)]),
            action_sequence_keys=("action",),
            prompt_from_task=True,
        ),
        data_transforms=lambda model: transforms.Group(inputs=[LiberoInputs(model.model_type), relative]),
        model_transforms=lambda model: transforms.Group(inputs=for_model),
    )
    return config.TrainConfig(
        name="benchmark",
        data=data,
        batch_size=BATCH_SIZE,
        num_workers=options.workers,
        assets_base_dir=str(options.norm_stats or "assets"),
    )


def time_loader(config, options):
    import jax
    from openpi.training.data_loader import create_data_loader

    count = options.warmup + options.batches
    loader = create_data_loader(config, shuffle=True, num_batches=count, skip_norm_stats=True)
    digest = xxhash.xxh3_64()
    for number, batch in enumerate(loader, start=1):
        for values in map(np.ascontiguousarray, jax.tree.leaves(batch)):
            digest.update(f"{values.dtype}{values.shape}".encode())
            digest.update(values)
        if number == options.warmup:
            started = time.perf_counter()
            cpu_before = measure_cpu()
        if number % 10 == 0:
            print(f"digest of {number} batches: {digest.hexdigest()}")
    samples = options.batches * BATCH_SIZE
    rate = samples / (time.perf_counter() - started)
    own, workers = (measure_cpu() - cpu_before) / samples * 1000
    print(f"{options.reader}: {rate:.1f} samples/s; CPU a sample: {own:.1f} ms here and {workers:.1f} ms in workers")


def measure_cpu():
    """The seconds of CPU time of this process, and of its workers."""
    workers = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return np.array([time.process_time(), workers])


def time_norm_stats(config, options):
    from openpi.training import config as configs

    configs._CONFIGS_DICT[config.name] = config
    # Workers must be able to import the script's transform.
    sys.path.append(str(options.checkout / "scripts"))
    import compute_norm_stats

    started = time.perf_counter()
    compute_norm_stats.main(config.name)
    print(f"{options.reader}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
