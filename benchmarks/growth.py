"""Measures how time and memory grow with the number of concepts, annotators, classes and rows.

Each case runs at two sizes, in a new process with a limit on its memory.

Run: python benchmarks/growth.py [CASE]...
"""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import cbm_jobs
from cbm_core import UserError
from cbm_core.allocator import keep_freed_memory
from cbm_core.answers.intervention_curves import Interventions
from cbm_core.inference import engine

CAP_BYTES = 3 * 2**30  # on a process's data segment
TINY = {"backbone.name": "small-cnn", "image_size": 32, "augment": "none", "epochs": 1}
Work = Callable[[], object]


def random_table(folder: Path, rows: int, images: int, classes: int = 10) -> pd.DataFrame:
    """Write so many random `images`, and return a table with so many `rows` about them."""
    random = np.random.default_rng(0)
    for number in range(images):
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"{number}.png")
    image = np.arange(rows) % images
    split = np.where(image < 0.4 * images, "test", "train")
    return pd.DataFrame({"image": [f"{n}.png" for n in image], "label": np.arange(rows) % classes, "split": split})


def packing_work(folder: Path, rows: pd.DataFrame | Path, **roles: Any) -> Work:
    """Return a function that packs these rows."""
    columns = {"image": "image", "label": "label", "split": "split"}
    return partial(cbm_jobs.pack_table, rows, folder / "data", root=folder, quiet=True, **columns, **roles)


def train_bottleneck(folder: Path, rows: pd.DataFrame, concepts: int, values: list[str]) -> Path:
    """Add so many `concepts` with random `values` to the rows, train on them, and return the run's folder."""
    answers = np.random.default_rng(0).choice(values, (len(rows), concepts))
    packing_work(folder, rows.join(pd.DataFrame(answers).add_prefix("c")), concepts="c*")()
    cbm_jobs.train("joint", folder / "data", folder / "run", TINY, quiet=True)
    return folder / "run"


def ungrouped_concepts(folder: Path, size: int) -> Work:
    """Prepare an intervention curve over `size` binary concepts."""
    run = train_bottleneck(folder, random_table(folder, 2500, 2500), size, ["0", "1"])
    return partial(cbm_jobs.intervene, run, orders=1, quiet=True)


def explained_concepts(folder: Path, size: int) -> Work:
    """Prepare the explanation of one image with `size` categorical concepts."""
    run = train_bottleneck(folder, random_table(folder, 100, 100), size, ["big", "medium", "small"])
    return partial(cbm_jobs.predict, run, folder / "0.png", explain=True, quiet=True)


def annotators(folder: Path, size: int) -> Work:
    """Prepare the training of TRAM with `size` annotators."""
    rows = random_table(folder, 80_000, 80_000).assign(
        split="train", annotator=np.random.default_rng(0).permutation(80_000) % size
    )
    packing_work(folder, rows, privileged="annotator")()
    return partial(cbm_jobs.train, "tram", folder / "data", folder / "run", TINY, quiet=True)


def classes(folder: Path, size: int) -> Work:
    """Prepare an intervention curve with `size` classes."""
    run = train_bottleneck(folder, random_table(folder, 30_000, 5000, size), 4, ["0", "1"])
    return partial(cbm_jobs.intervene, run, orders=1, quiet=True)


def notes(folder: Path, size: int) -> Work:
    """Prepare the packing of a table in which a column of free text, with `size` values, is taken for a concept."""
    return packing_work(
        folder, random_table(folder, size, 100).assign(note=[f"seen on day {n}" for n in range(size)]), concepts="*"
    )


def parquet_rows(folder: Path, size: int) -> Work:
    """Prepare the packing of a small Parquet file that holds `size` rows."""
    part = pa.table({name: pa.repeat(name, 10**6).dictionary_encode() for name in ("image", "label", "split")})
    with pq.ParquetWriter(folder / "table.parquet", part.schema) as writer:
        for _ in range(size // len(part)):
            writer.write_table(part)
    return packing_work(folder, folder / "table.parquet")


class Case(NamedTuple):
    """One measurement. A command has a fixed cost of some seconds, so the function that grows can be timed alone."""

    sizes: tuple[int, int]
    owner: Any = None  # the class or module through which that function is called
    function: Any = None


CASES = {
    ungrouped_concepts: Case((300, 3000), Interventions, Interventions.curve),
    explained_concepts: Case((300, 600), engine, engine.explain),
    annotators: Case((500, 50_000)),
    classes: Case((2000, 20_000), Interventions, Interventions.curve),
    notes: Case((4000, 40_000)),
    parquet_rows: Case((100_000_000, 200_000_000)),
}


def measure(prepare: Callable[[Path, int], Work], work: Work) -> str:
    """Do the `work` that the case `prepare` gave, and describe its time and its peak memory."""
    keep_freed_memory()
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    _, owner, function = CASES[prepare]
    inner_times = []

    def timed(*arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments, **keywords)
        inner_times.append(f", of which {function.__name__} {time.perf_counter() - started:.2f} s")
        return result

    if owner:
        setattr(owner, function.__name__, timed)
    outcome = ""
    started = time.perf_counter()
    try:
        work()
    except UserError as refusal:
        outcome = f". Refused: {refusal}"
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return f"{time.perf_counter() - started:.1f} s{''.join(inner_times)}, {peak:,.0f} MB at most{outcome}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"Of {', '.join(case.__name__ for case in CASES)}. By default, all.")
    chosen = parser.parse_args().cases
    for case in (case for case in CASES if case.__name__ in chosen or not chosen):
        for size in CASES[case].sizes:
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
                print(f"{case.__name__}, {size:,}: {fresh.submit(measure, case, case(Path(folder), size)).result()}")


if __name__ == "__main__":
    main()
