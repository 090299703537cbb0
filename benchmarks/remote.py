"""A LeRobot dataset on S3 at 30 ms a request, beside the same on the local disk.

    python -m benchmarks.remote DATASET [--seconds S] [--cases NAME...]

The server is a small stand-in for S3 in a process of its own, since moto copies the whole object for every range that
it serves, on the cores that the reader needs. The client is the real one. The frame cache holds only the pool.
"""

import argparse
import asyncio
import math
import multiprocessing
import os
import time
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import xxhash
from aiohttp import web

from robowin import LeRobotDataset, Loader
from robowin.io.block_cache import LIMIT_VARIABLE
from tests.support.servers import BUCKET, s3_options

DELAY_S = 0.03
BATCH_SIZE = 32
POOL_SIZE = 2048
WARM_UP_BATCHES = 64
# The shuffle, and the share of the dataset's bytes that there is room for. None is the local disk.
CASES = {
    "pool-local": ("pool", None),
    "pool-tenth": ("pool", 0.1),
    "pool-all": ("pool", 2),
    "true-local": (True, None),
    "true-tenth": (True, 0.1),
    "true-all": (True, 2),
}


def serve(root, port, traffic):
    """Answer HEAD, ranged GET and listings. `traffic` counts the requests for videos, and their bytes."""
    files = {str(path.relative_to(root.parent)): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    async def answer(request):
        await asyncio.sleep(DELAY_S)
        if "list-type" in request.query:
            names = [name for name in files if name.startswith(request.query.get("prefix", ""))]
            entry = '<Contents><Key>{}</Key><Size>{}</Size><ETag>"1"</ETag></Contents>'
            entries = "".join(entry.format(name, len(files[name])) for name in names)
            return web.Response(text=f"<ListBucketResult><KeyCount>{len(names)}</KeyCount>{entries}</ListBucketResult>")
        name = unquote(request.path).removeprefix(f"/{BUCKET}/")
        if name not in files:
            return web.Response(status=404)
        if request.method == "HEAD":
            return web.Response(headers={"ETag": '"1"', "Content-Length": str(len(files[name]))})
        data = files[name][request.http_range]
        if name.endswith(".mp4"):
            traffic[0] += 1
            traffic[1] += len(data)
        return web.Response(body=data, status=206, headers={"ETag": '"1"'})

    async def run():
        server = await asyncio.get_running_loop().create_server(web.Server(answer, access_log=None), "127.0.0.1", 0)
        port.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(run())


def measure(location, options, shuffle, seconds, traffic):
    """Samples a second; CPU ms, requests and KB for each sample; and a digest of the batches before those."""
    cameras = LeRobotDataset(location, storage_options=options, cache=False).cameras.values()
    cache = POOL_SIZE * sum(camera.cache.packing.nbytes for camera in cameras)
    del cameras
    dataset = LeRobotDataset(
        location, storage_options=options, frame_offsets={"action": range(16)}, return_uint8=True, cache=cache
    )
    pool = {"pool_size": POOL_SIZE} if shuffle == "pool" else {}
    batches = iter(Loader(dataset, BATCH_SIZE, shuffle=shuffle, seed=0, **pool))
    digest = xxhash.xxh3_64()
    for batch in islice(batches, WARM_UP_BATCHES):
        for name in dataset.cameras:
            digest.update(batch[name].contiguous().numpy())
    requests, fetched = traffic
    start = time.perf_counter()
    cpu_start = time.process_time()
    samples = 0
    for batch in batches:
        samples += len(batch["index"])
        if time.perf_counter() - start > seconds:
            break
    rate = samples / (time.perf_counter() - start)
    cpu_ms = 1000 * (time.process_time() - cpu_start) / samples
    return rate, cpu_ms, (traffic[0] - requests) / samples, (traffic[1] - fetched) / 1000 / samples, digest.hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    root = arguments.dataset.absolute()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    port = multiprocessing.Queue()
    traffic = multiprocessing.RawArray("q", 2)
    multiprocessing.Process(target=serve, args=(root, port, traffic), daemon=True).start()
    options = s3_options(f"http://127.0.0.1:{port.get()}")
    size = sum(path.stat().st_size for path in root.rglob("*.mp4"))
    print(f"{size / 1e6:.0f} MB of video, {size / 1000 / len(LeRobotDataset(root, cache=False)):.2f} KB a sample")
    print("case        samples/s  CPU ms  requests     KB  digest")
    for case in arguments.cases:
        shuffle, share = CASES[case]
        os.environ[LIMIT_VARIABLE] = str(math.floor((share or 0) * size / 1e6))
        source = (root, None) if share is None else (f"s3://{BUCKET}/{root.name}", options)
        row = measure(*source, shuffle, arguments.seconds, traffic)
        print("{:12}{:9.0f}{:8.2f}{:10.3f}{:7.2f}  {}".format(case, *row), flush=True)


if __name__ == "__main__":
    main()
