"""A LeRobot dataset read from moto's S3 with 30 ms added to each request: python -m benchmarks.remote DATASET"""

import importlib
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
from werkzeug.wrappers import Request, Response

from robowin import LeRobotDataset, Loader
from robowin.io.block_cache import LIMIT_VARIABLE
from robowin.media.video_decoder import byte_range
from tests.support.servers import BUCKET, s3_server

DELAY_S, BATCH, MAX_BATCHES, MAX_SECONDS = 0.03, 32, 120, 6
# Keeping 8 MB stands for a dataset larger than the local disk.
CASES = [("local", "", 2), ("moto", "", 2), ("moto", "8", 2), ("lean", "8", 2)]


def serve(root, pipe):
    """In a process of its own, so that the server does not share the reader's interpreter lock."""
    with s3_server() as server:
        pipe.send((server.upload(root, "dataset"), server.options))
        apps = {"moto": server.app, "lean": lean(server.app, Path(root))}
        while name := pipe.recv():
            pipe.send((len(server.requests), server.bytes_sent))
            server.reset()
            server.app, server.delay_s = apps[name], DELAY_S


def lean(moto, root):
    """Answers ranged reads itself, as moto copies the whole object for each and so serves few a second."""
    files = {f"/{BUCKET}/dataset/{path.relative_to(root)}": path.read_bytes() for path in root.rglob("*.mp4")}

    @Request.application
    def app(request):
        if not (request.range and request.path in files):
            return moto
        return Response(files[request.path][slice(*request.range.ranges[0])], 206)

    return app


def bytes_used(dataset, rows):
    """Those of the tables, and of the distinct groups of pictures that hold `rows`."""
    used = sum(file.size for file in dataset.table.storage.files)
    for camera in dataset.table.open(dataset.meta.video_keys).values():
        video = camera.source
        groups = {(file, video.index(file).find_gop(frame)) for file, frame in map(video.locate, rows)}
        used += sum(byte_range(video.index(file), video.index(file).packets(group))[1] for file, group in groups)
    return used


def measure(location, options, workers):
    start = time.perf_counter()
    dataset = LeRobotDataset(
        location, storage_options=options, frame_offsets={"action": range(100)}, return_uint8=True, cache=False
    )
    order = np.random.default_rng(0).permutation(len(dataset))[: MAX_BATCHES * BATCH].tolist()
    times = []
    for _ in Loader(dataset, BATCH, sampler=order, num_workers=workers):
        times.append(time.perf_counter() - start)
        if times[-1] - times[0] > MAX_SECONDS:
            break
    rate = (len(times) - 1) * BATCH / (times[-1] - times[0])
    return dataset, order[: len(times) * BATCH], times[0], rate


if __name__ == "__main__":
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    pipe, servers_end = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(sys.argv[1], servers_end), daemon=True).start()
    uri, options = pipe.recv()
    for module in ("s3fs", "pandas"):  # Their imports would count against whichever case came first.
        importlib.import_module(module)

    def traffic(next_server):
        pipe.send(next_server)
        return pipe.recv()

    print("source  MB kept  threads  first batch s  samples/s  requests  MB fetched  MB used")
    for source, limit, workers in CASES:
        os.environ[LIMIT_VARIABLE] = limit
        traffic("lean" if source == "lean" else "moto")
        dataset, rows, first_s, rate = measure(sys.argv[1] if source == "local" else uri, options, workers)
        requests, fetched = traffic("moto")
        row = source, limit or "all", workers, first_s, rate, requests, fetched / 1e6, bytes_used(dataset, rows) / 1e6
        print("{:8}{:>7}{:9}{:15.2f}{:11.0f}{:10}{:12.1f}{:9.1f}".format(*row), flush=True)
