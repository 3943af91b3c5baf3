"""What loading and saving cost the thread that launches a GPU's kernels. Neither measure needs a GPU.

Launching: a thread makes tiny PyTorch calls between the batches of 256 that it takes from the loader, so many that it
takes about 3,000 images a second. Its peer makes the same calls while the same loader gives a batch for each step
to an unrelated process.

Waiting: our loop with a step that only waits, in epochs of 50 steps, saving ResNet-50's weights and momentum every
2 seconds. Its peer waits as long, and neither loads nor saves.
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
from torch import Tensor
from training import DEFAULTS, our_loop, our_turn
from turns import ratio, seconds, take_turns

from cbm_core.allocator import keep_freed_memory
from cbm_core.batch import Batch
from cbm_core.config_parsing import build_config
from cbm_core.ranks import Ranks, Worker
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset

IMAGES_PER_SECOND, BATCH_SIZE, SIZE, STEPS = 3000, 256, 72, 24
STEP_SECONDS, EPOCH_STEPS, EPOCHS = 0.054, 50, 3  # a ResNet-50 step on 256 images takes an H200 that long


def endless(data: Path) -> Iterator[Batch]:
    loader = Loader(data, batch_size=BATCH_SIZE, image_size=SIZE, augment="crop-flip", threads=1, drop_last=True)
    return chain.from_iterable(repeat(loader))


def load_on_request(data: Path, requests: Connection) -> None:
    keep_freed_memory()
    for _ in endless(data):
        requests.send(None)
        requests.recv()


def launching(data: Path, repeats: int) -> None:
    ours, value = endless(data), torch.zeros(1)
    requests, theirs = multiprocessing.Pipe()
    unrelated = multiprocessing.get_context("spawn").Process(target=load_on_request, args=(data, theirs), daemon=True)
    unrelated.start()

    call_seconds = min(timeit.repeat(lambda: value.add_(1), number=20_000, repeat=20)) / 20_000
    calls = round(BATCH_SIZE / IMAGES_PER_SECOND / call_seconds)

    def steps(next_batch: object) -> None:
        for _ in range(STEPS):
            next_batch()
            for _ in range(calls):
                value.add_(1)

    takers = {"ours": partial(next, ours), "unrelated": lambda: requests.send(requests.recv())}
    times = take_turns({name: partial(seconds, partial(steps, taker)) for name, taker in takers.items()}, repeats)
    unrelated.kill()
    rate = STEPS * BATCH_SIZE / statistics.median(times["ours"])
    share = ratio(times["unrelated"], times["ours"])
    print(f"Launching {calls:,} calls a batch, at {rate:,.0f} images per second: {share}", flush=True)


def waiting(data: Path, repeats: int, batch_size: int) -> None:
    settings = {"method.name": "baseline", "batch_size": batch_size, "image_size": SIZE, "checkpoint_seconds": 2}
    with our_loop(build_config(DEFAULTS, settings), Dataset(data), EPOCH_STEPS, Worker(Ranks(), 1)) as loop:
        optimizer, losses = loop.stepper.optimizer, {"loss": torch.ones(())}
        for parameter in loop.stepper.parameters.values():
            optimizer.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)

        def step(*_: object) -> dict[str, Tensor]:
            time.sleep(STEP_SECONDS)
            loop.writer.wait_for_snapshot()  # as the optimizer does
            return losses

        def ours() -> float:
            return seconds(lambda: [loop.run_epoch() for _ in range(EPOCHS - 1)]) + our_turn(loop)

        def bare() -> float:
            return seconds(lambda: [time.sleep(STEP_SECONDS) for _ in range(EPOCHS * EPOCH_STEPS)])

        loop.stepper.step = step
        times = take_turns({"ours": ours, "bare": bare}, repeats)
    rate = EPOCHS * EPOCH_STEPS * batch_size / statistics.median(times["ours"])
    print(f"Waiting, at {rate:,.0f} images per second: {ratio(times['bare'], times['ours'])}")
    print(f"A checkpoint takes {loop.writer.seconds_to_save:.2f} s to write.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a packed data set of small JPEGs")
    parser.add_argument(
        "--repeats", type=int, default=5, help="of waiting; launching is short, and has five times as many"
    )
    parser.add_argument("--waiting-batch-size", type=int, default=64, help="no more than one core decodes in a step")
    parser.add_argument("--only", choices=["launching", "waiting"])
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    if arguments.only != "waiting":
        launching(arguments.data, 5 * arguments.repeats)
    if arguments.only != "launching":
        waiting(arguments.data, arguments.repeats, arguments.waiting_batch_size)


if __name__ == "__main__":
    main()
