"""robowin beside LeRobot with torchcodec, on data that is several times the cache, and on data that fits.

    python -m benchmarks.ordinary_size DATASET SCRATCH [--only NAME...] [--readers NAME...]

With no options it makes the README's table. DATASET is a LeRobot v3.0 dataset of one data file and one AV1 video, such
as two minutes of a robot. It is repeated into SCRATCH. Every reader runs in a fresh process, on shuffled batches of 32
with uint8 frames.

Where an epoch is short, the last quarter of one warms the cache and the whole of the next is timed. Otherwise a stretch
of the first epoch is timed, once the cache has filled. No frame is then left from an earlier epoch. Data that fits is
timed after two epochs.
"""

import argparse
import math
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import psutil
import xxhash
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import robowin
from benchmarks.repeat import repeat

BATCH_SIZE = 32
ACTIONS = 16
WORKERS = 2
PEER_WORKERS = (2, 3)
MIN_FRAMES = 18_000
MEMORY_READINGS = 8
WARM_UP_FROM = 0.75
FULL_SHARE = 0.99
JITTER = (0.2, 0.2, 0.2, 0.05)


class Work(NamedTuple):
    codec: str
    cameras: int
    frames: int
    cached_share: float
    scale: int = 1
    whole_epoch: bool = True
    transform: str = ""

    @property
    def fits(self) -> bool:
        return self.cached_share == 1


WORK = {
    "two-cameras": Work("av1", cameras=2, frames=1, cached_share=1 / 4),
    "one-camera": Work("av1", cameras=1, frames=1, cached_share=1 / 10),
    "eight-frames": Work("av1", cameras=1, frames=8, cached_share=1 / 10, whole_epoch=False),
    "long-gops": Work("h264", cameras=1, frames=1, cached_share=1 / 10),
    "long-gops-fivefold": Work("h264", cameras=1, frames=1, cached_share=1 / 10, scale=5, whole_epoch=False),
    "tenfold": Work("av1", cameras=2, frames=1, cached_share=1 / 40, scale=10, whole_epoch=False),
    "a-fortieth": Work("av1", cameras=2, frames=1, cached_share=1 / 40),
    "augmented": Work("av1", cameras=1, frames=1, cached_share=1 / 10, transform="augment"),
    "fits": Work("av1", cameras=1, frames=1, cached_share=1),
    "fits-augmented": Work("av1", cameras=1, frames=1, cached_share=1, transform="augment"),
    "fits-jittered": Work("av1", cameras=1, frames=1, cached_share=1, transform="jitter"),
}
HEADLINE_WORK = ["two-cameras", "eight-frames", "long-gops", "augmented", "fits", "fits-augmented"]
HEADLINE_READERS = ["lerobot", "loader-true", "loader-pool"]
INTERFACES = ("loader", "processes", "stock", "train")
READERS = ["uncached", *(f"{interface}-{shuffle}" for interface in INTERFACES for shuffle in ("true", "pool"))]


class Result(NamedTuple):
    rate: float
    cpu_ms: float
    hit_rate: float
    memory_gb: list[float]
    digest: str


def prepare(work: Work, source: Path, scratch: Path) -> Path:
    table = robowin.open_table(source, image_size=(360, 640), cache=False)
    if work.codec == "h264" and not (source := scratch / "h264").exists():
        robowin.write_lerobot(table, source, encoding=robowin.Encoding("h264", keyframe_every=250))
    times = 1 if work.fits else math.ceil(MIN_FRAMES / len(table)) * work.scale
    return repeat(source, scratch / f"{work.codec}-{work.cameras}-cameras-{times}-times", times, work.cameras)


def describe(work: Work, path: Path) -> tuple[dict[str, list[float]], int]:
    """The windows to read, and the bytes that all decoded frames take in the cache."""
    dataset = robowin.LeRobotDataset(path, cache=False)
    windows = {"action": [step / dataset.fps for step in range(ACTIONS)]}
    if work.frames > 1:
        windows |= {name: [step / dataset.fps for step in range(1 - work.frames, 1)] for name in dataset.cameras}
    return windows, len(dataset) * sum(camera.cache.packing.nbytes for camera in dataset.cameras.values())


def time_lerobot(work: Work, path: Path, windows: dict, workers: int, seconds: float) -> Result:
    from lerobot.datasets import LeRobotDataset
    from lerobot.transforms import ImageTransforms, ImageTransformsConfig

    warnings.filterwarnings("ignore", "This DataLoader will create")
    transforms = {"augment": ImageTransforms(ImageTransformsConfig(enable=True)), "jitter": v2.ColorJitter(*JITTER)}
    transform = transforms.get(work.transform)
    dataset = LeRobotDataset("a/b", path, delta_timestamps=windows, return_uint8=True, image_transforms=transform)
    assert dataset._video_backend == "torchcodec"
    batches = read_epochs(DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=True))
    # Workers deliver in rounds, so only whole rounds are counted.
    read(batches, seconds / 4, workers)
    rate, cpu_ms, _ = read(batches, seconds, workers)
    return Result(rate, cpu_ms, 0, [], hash_samples(work, dataset))


def time_robowin(work: Work, path: Path, windows: dict, reader: str, cache: int, seconds: float) -> Result:
    is_cached = reader != "uncached"
    whole_epoch = work.whole_epoch and is_cached
    start = WARM_UP_FROM if whole_epoch and not work.fits else 0
    if reader.startswith("train"):
        dataset, loader = open_trainers_loader(path, reader, cache, start)
    else:
        dataset, loader = open_loader(work, path, windows, reader, cache if is_cached else 0, start)
    batches = read_epochs(loader)
    if work.fits and is_cached:
        for _ in range(2):
            read(loader, math.inf)
    elif whole_epoch:
        read(loader, math.inf)
        batches = iter(loader)
        seconds = math.inf
    else:
        while is_cached and dataset.cache_info().size_bytes < FULL_SHARE * cache:
            next(batches)
        read(batches, seconds if is_cached else seconds / 4)
    before = dataset.cache_info()
    rate, cpu_ms, memory_gb = read(batches, seconds)
    after = dataset.cache_info()
    hit_rate = (after.hits - before.hits) / (after.hits + after.misses - before.hits - before.misses)
    return Result(rate, cpu_ms, hit_rate, memory_gb, hash_samples(work, dataset))


def read_epochs(loader):
    return chain.from_iterable(loader for _ in count())


def open_loader(work: Work, path: Path, windows: dict, reader: str, cache: int, start: float):
    """A dataset, and a `Loader` or stock `DataLoader` that begins at the share `start` of its first epoch."""
    transform = {"augment": robowin.Augment(), "jitter": robowin.ColorJitter(*JITTER)}.get(work.transform)
    options = {"delta_timestamps": windows, "return_uint8": True, "image_transforms": transform}
    dataset = robowin.LeRobotDataset(path, cache=cache, **options)
    shuffle = "pool" if reader.endswith("pool") else True
    if reader.startswith("stock"):
        sampler = robowin.Sampler(dataset, shuffle=shuffle)
        sampler.load_state_dict(sampler.state_dict() | {"index": int(start * len(dataset))})
        return dataset, DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=WORKERS, persistent_workers=True)
    workers = "process" if reader.startswith("processes") else None
    loader = robowin.Loader(dataset, BATCH_SIZE, shuffle=shuffle, workers=workers)
    loader.load_state_dict(loader.state_dict() | {"step": int(start * len(loader))})
    return dataset, loader


def open_trainers_loader(path: Path, reader: str, cache: int, start: float):
    """The same for `robowin train` with ACT, which reads one frame a sample. No policy runs."""
    from tests.support.trainer_loaders import build_loaders

    policy = ["--policy.type=act", f"--policy.chunk_size={ACTIONS}", f"--policy.n_action_steps={ACTIONS}"]
    reading = [f"--batch_size={BATCH_SIZE}", f"--num_workers={WORKERS}", f"--cache={cache}"]
    shuffle = "--shuffle=pool" if reader.endswith("pool") else "--shuffle=uniform"
    step = int(start * len(robowin.open_table(path)) / BATCH_SIZE)
    dataset, loader, _ = build_loaders(path, *policy, *reading, shuffle, step=step)
    return dataset, loader


def read(batches, seconds: float, round_size: int = WORKERS) -> tuple[float, float, list[float]]:
    """Samples a second, CPU milliseconds a sample, and this process's resident memory along the way."""
    started = time.perf_counter()
    cpu_before = measure_cpu_s()
    samples = 0
    memory_gb = []
    for number, batch in enumerate(batches, start=1):
        samples += len(batch["index"])
        if number % 16 == 0:
            memory_gb.append(psutil.Process().memory_info().rss / 1e9)
        if number % round_size == 0 and time.perf_counter() - started > seconds:
            break
    rate = samples / (time.perf_counter() - started)
    return rate, (measure_cpu_s() - cpu_before) / samples * 1000, memory_gb[:: len(memory_gb) // MEMORY_READINGS or 1]


def measure_cpu_s() -> float:
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in [own, *own.children()])


def hash_samples(work: Work, dataset) -> str:
    """A digest of the tensors of some samples, of which ours come partly from the cache."""
    # The draws differ, so the pictures are compared without them. The tests compare each transform's pixels.
    if work.transform:
        dataset.set_image_transforms(None)
    digest = xxhash.xxh3_64()
    for index in range(0, len(dataset), len(dataset) // 12):
        for _, value in sorted(dataset[index].items()):
            digest.update(value.encode() if isinstance(value, str) else value.numpy().tobytes())
    return digest.hexdigest()


def in_fresh_process(function, *arguments) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=use_fork) as pool:
        return pool.submit(function, *arguments).result()


def use_fork() -> None:
    multiprocessing.set_start_method("fork", force=True)


def compare(name: str, source: Path, scratch: Path, readers: list[str], seconds: float) -> None:
    work = WORK[name]
    path = prepare(work, source, scratch)
    windows, full_bytes = describe(work, path)
    cache = int(full_bytes * work.cached_share)
    print(f"{name}: {full_bytes / 1e9:.1f} GB decoded, {cache / 1e9:.2f} GB of cache", flush=True)
    peer = None
    if "lerobot" in readers:
        peers = {n: in_fresh_process(time_lerobot, work, path, windows, n, seconds) for n in PEER_WORKERS}
        peer = max(peers.values())
        print("  lerobot    ", ", ".join(f"{each.rate:.1f}/s on {n} workers" for n, each in peers.items()), flush=True)
    for reader in (reader for reader in readers if reader != "lerobot"):
        if reader.startswith("train") and (work.frames > 1 or work.transform):
            continue
        ours = in_fresh_process(time_robowin, work, path, windows, reader, cache, seconds)
        assert peer is None or ours.digest == peer.digest, "The samples differ from LeRobot's."
        ratio = f"{ours.rate / peer.rate:5.1f}x" if peer else ""
        memory = " ".join(f"{each:.2f}" for each in ours.memory_gb)
        line = f"{ours.rate:6.0f}/s {ratio} {ours.cpu_ms:5.2f} ms of CPU, {ours.hit_rate:4.0%} hits; GB: {memory}"
        print(f"  {reader:16}{line}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(WORK), default=HEADLINE_WORK)
    parser.add_argument("--readers", nargs="+", choices=["lerobot", *READERS], default=HEADLINE_READERS)
    parser.add_argument("--seconds", type=float, default=10.0, help="how long a stretch of an epoch is timed")
    given = parser.parse_args()
    for name in given.only:
        compare(name, given.dataset, given.scratch, given.readers, given.seconds)
