"""Measures how much loading and saving slow the thread that launches a GPU's kernels. It needs no GPU.

Launching: a thread takes batches of 256 from the loader. Between them it makes so many tiny PyTorch calls that it
takes about 3,000 images a second. For comparison, it makes the same calls while an unrelated process takes the batches.

Waiting: our loop runs with a step that only waits, in epochs of 50 steps, and saves ResNet-50's weights and momentum
every 2 seconds. For comparison, a bare loop waits as long, and neither loads nor saves.

Run: python benchmarks/feeding.py DATA
"""

import argparse
import multiprocessing
import statistics
import time
import timeit
from collections.abc import Iterator
from functools import partial
from itertools import chain, repeat
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from timing import format_ratio, seconds_taken, take_turns
from torch import Tensor
from training import DEFAULTS, our_loop, time_our_epoch

from cbm_core.allocator import keep_freed_memory
from cbm_core.batch import Batch
from cbm_core.config_parsing import build_config
from cbm_core.ranks import Ranks, Worker
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset

IMAGES_PER_SECOND = 3000
BATCH_SIZE = 256
IMAGE_SIZE = 72
LAUNCHING_STEPS = 24
STEP_SECONDS = 0.054  # a ResNet-50 step on 256 images takes this long on an H200
EPOCH_STEPS = 50
EPOCHS = 3


def endless_batches(data: Path) -> Iterator[Batch]:
    loader = Loader(data, batch_size=BATCH_SIZE, image_size=IMAGE_SIZE, augment="crop-flip", threads=1, drop_last=True)
    return chain.from_iterable(repeat(loader))


def load_on_request(data: Path, requests: Connection) -> None:
    """Load one batch for each message on the connection."""
    keep_freed_memory()
    for _ in endless_batches(data):
        requests.send(None)
        requests.recv()


def measure_launching(data: Path, repeats: int) -> None:
    """Print the speed of a thread that takes batches itself, as a share of its speed when another process does."""
    batches = endless_batches(data)
    value = torch.zeros(1)
    requests, other_end = multiprocessing.Pipe()
    unrelated = multiprocessing.get_context("spawn").Process(
        target=load_on_request, args=(data, other_end), daemon=True
    )
    unrelated.start()

    call_seconds = min(timeit.repeat(lambda: value.add_(1), number=20_000, repeat=20)) / 20_000
    calls = round(BATCH_SIZE / IMAGES_PER_SECOND / call_seconds)

    def steps(next_batch: object) -> None:
        for _ in range(LAUNCHING_STEPS):
            next_batch()
            for _ in range(calls):
                value.add_(1)

    takers = {"ours": partial(next, batches), "unrelated": lambda: requests.send(requests.recv())}
    times = take_turns({name: partial(seconds_taken, partial(steps, taker)) for name, taker in takers.items()}, repeats)
    unrelated.kill()
    rate = LAUNCHING_STEPS * BATCH_SIZE / statistics.median(times["ours"])
    share = format_ratio(times["unrelated"], times["ours"])
    print(f"Launching {calls:,} calls a batch, at {rate:,.0f} images per second: {share}", flush=True)


def measure_waiting(data: Path, repeats: int, batch_size: int) -> None:
    """Print the speed of our loop with a step that only waits, as a share of a bare loop's speed."""
    settings = {"method.name": "baseline", "batch_size": batch_size, "image_size": IMAGE_SIZE, "checkpoint_seconds": 2}
    with our_loop(build_config(DEFAULTS, settings), Dataset(data), EPOCH_STEPS, Worker(Ranks(), 1)) as loop:
        optimizer = loop.stepper.optimizer
        losses = {"loss": torch.ones(())}
        for parameter in loop.stepper.parameters.values():
            optimizer.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)

        def step(*_: object) -> dict[str, Tensor]:
            time.sleep(STEP_SECONDS)
            loop.writer.wait_for_snapshot()  # as the optimizer does
            return losses

        def ours() -> float:
            return seconds_taken(lambda: [loop.run_epoch() for _ in range(EPOCHS - 1)]) + time_our_epoch(loop)

        def bare() -> float:
            return seconds_taken(lambda: [time.sleep(STEP_SECONDS) for _ in range(EPOCHS * EPOCH_STEPS)])

        loop.stepper.step = step
        times = take_turns({"ours": ours, "bare": bare}, repeats)
    rate = EPOCHS * EPOCH_STEPS * batch_size / statistics.median(times["ours"])
    print(f"Waiting, at {rate:,.0f} images per second: {format_ratio(times['bare'], times['ours'])}")
    print(f"A checkpoint takes {loop.writer.seconds_to_save:.2f} s to write.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a packed data set of small JPEGs")
    parser.add_argument("--repeats", type=int, default=5, help="turns of waiting. Launching gets five times as many")
    parser.add_argument("--waiting-batch-size", type=int, default=64, help="no more than one core decodes in a step")
    parser.add_argument("--only", choices=["launching", "waiting"])
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    if arguments.only != "waiting":
        measure_launching(arguments.data, 5 * arguments.repeats)
    if arguments.only != "launching":
        measure_waiting(arguments.data, arguments.repeats, arguments.waiting_batch_size)


if __name__ == "__main__":
    main()
