"""Time statistics, and what normalization, ACT's form and augmentation add to a cached read.

python benchmarks/transforms.py
"""

import io
import time
import timeit

import numpy as np
import pyarrow as pa
from PIL import Image

import robowin

BATCH, HORIZON, JOINTS = 32, 100, 14


def joints(frames, episode_length):
    generator = np.random.default_rng(0)
    episodes, positions = np.divmod(np.arange(frames), episode_length)
    vectors = {name: generator.standard_normal((frames, JOINTS), np.float32) for name in ("state", "action")}
    return {"episode_index": episodes, "frame_index": positions, **vectors}


def filmed(cameras, size, frames=256):
    picture = io.BytesIO()
    Image.new("RGB", size[::-1], (200, 120, 40)).save(picture, "JPEG")
    columns = {name: list(values) for name, values in joints(frames, 128).items()}
    columns |= {f"camera{number}": [{"bytes": picture.getvalue(), "path": ""}] * frames for number in range(cameras)}
    return robowin.open_table(pa.table(columns), cache=2**30)


def batch_ms(*datasets):
    """The best of several turns each, taken alternately so that a noisy moment hits all alike."""
    indices = np.random.default_rng(0).permutation(len(datasets[0]))[:BATCH]
    timers = [timeit.Timer(lambda dataset=dataset: dataset.get_batch(indices)) for dataset in datasets]
    number = max(int(0.01 / min(timers[0].repeat(2, 1))), 1)
    return np.min([[timer.timeit(number) for timer in timers] for _ in range(8)], axis=0) / number * 1e3


def time_statistics():
    relative = robowin.RelativeActions(state="state")
    chunks = {"frame_offsets": {"action": range(16)}, "boundary": "pad", "adapter": relative}
    sources = {
        "1,000,000 frames": robowin.open_table(joints(1_000_000, 500)),
        "200,000 relative chunks of 16": robowin.WindowDataset(robowin.open_table(joints(200_000, 500)), **chunks),
    }
    for name, source in sources.items():
        compute_stats, start = robowin.compute_stats, time.perf_counter()
        compute_stats(source, columns=["action"])
        print(f"compute_stats, {name}, {JOINTS} wide: {time.perf_counter() - start:.2f} s")


def time_act():
    print(f"\n{'batch of 32, ms':<26}{'cached read':>12}{'+ Normalize':>12}{'ActDataset':>12}{'ACT adds':>10}")
    for cameras, size in ((3, (480, 640)), (1, (480, 640)), (3, (224, 224)), (1, (96, 96)), (0, (1, 1))):
        table = filmed(cameras, size)
        stats = robowin.compute_stats(table)
        normalize = robowin.Normalize(stats, {"state": "mean_std", "action": "mean_std"})
        for return_uint8 in (True, False) if cameras else (True,):
            options = {"frame_offsets": {"action": range(HORIZON)}, "boundary": "pad", "return_uint8": return_uint8}
            read, normalized, act = batch_ms(
                robowin.WindowDataset(table, **options),
                robowin.WindowDataset(table, **options, adapter=normalize),
                robowin.ActDataset(
                    table, state="state", action="action", horizon=HORIZON, stats=stats, return_uint8=return_uint8
                ),
            )
            name = (
                f"{cameras} x {size[1]}x{size[0]} {'uint8' if return_uint8 else 'float32'}" if cameras else "no camera"
            )
            print(f"{name:<26}{read:>12.3f}{normalized:>12.3f}{act:>12.3f}{act / read - 1:>10.0%}")


def time_augmentation():
    table, on = filmed(1, (224, 224)), {"cameras": "camera0"}
    steps = {
        "none": None,
        "crop to 200x200": robowin.RandomCrop((200, 200), **on),
        "jitter without hue": robowin.ColorJitter(0.2, 0.2, 0.2, **on),
        "jitter with hue": robowin.ColorJitter(0.2, 0.2, 0.2, 0.05, **on),
    }
    print(f"\n{'224x224, batch of 32, ms':<26}{'uint8':>12}{'float32':>12}")
    for name, step in steps.items():
        times = batch_ms(*(robowin.WindowDataset(table, adapter=step, return_uint8=flag) for flag in (True, False)))
        print(f"{name:<26}{times[0]:>12.2f}{times[1]:>12.2f}")


if __name__ == "__main__":
    time_statistics()
    time_act()
    time_augmentation()
