"""A LeRobot dataset read from moto's S3 with 30 ms added to each request: python -m benchmarks.remote DATASET"""

import multiprocessing
import os
import sys
import time

import numpy as np

from robowin import LeRobotDataset, Loader
from robowin.media.video_decoder import byte_range
from robowin.storage.blocks import LIMIT_VARIABLE
from tests.support.servers import s3_server

DELAY_S, BATCH, MAX_BATCHES, MAX_SECONDS = 0.03, 32, 120, 8


def serve(root, pipe):
    """In a process of its own, so that the server does not share the reader's interpreter lock."""
    with s3_server() as server:
        pipe.send((server.upload(root, "dataset"), server.options))
        while pipe.recv():
            pipe.send((len(server.requests), server.bytes_sent))
            server.reset()
            server.delay_s = DELAY_S


def bytes_used(dataset, rows):
    """Those of the tables, and of the distinct groups of pictures that hold `rows`."""
    used = sum(file.size for file in dataset.table.storage.placement.files)
    for camera in dataset.table.open(dataset.meta.video_keys).values():
        video = camera.source
        groups = {(file, video.index(file).group(frame)) for file, frame in map(video.locate, rows)}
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

    def traffic():
        pipe.send(True)
        return pipe.recv()

    print(f"{'source':26}{'first batch s':>14}{'samples/s':>11}{'requests':>10}{'MB fetched':>12}{'MB used':>9}")
    cases = [("local", "", None), ("S3", "", None), ("S3, 3 MB kept", "3", None), ("S3, 3 MB kept, 8 threads", "3", 8)]
    for name, limit, workers in cases:
        os.environ[LIMIT_VARIABLE] = limit
        traffic()
        dataset, rows, first_s, rate = measure(sys.argv[1] if name == "local" else uri, options, workers)
        requests, fetched = traffic()
        used = bytes_used(dataset, rows)
        print(f"{name:26}{first_s:14.2f}{rate:11.0f}{requests:10}{fetched / 1e6:12.1f}{used / 1e6:9.1f}", flush=True)
