"""How time and memory grow with concepts, annotators and classes. Each case runs at two sizes, under a memory cap."""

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
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import cbm_jobs
from cbm_core import UserError
from cbm_core.allocator import keep_freed_memory
from cbm_core.answers.intervention_curves import Interventions
from cbm_jobs.prediction import results

CAP_BYTES = 3 * 2**30  # on a process's data segment
TINY = {"backbone.name": "small-cnn", "image_size": 32, "augment": "none", "epochs": 1}
Work = Callable[[], object]


def table(folder: Path, rows: int, images: int, classes: int = 10) -> pd.DataFrame:
    random = np.random.default_rng(0)
    for number in range(images):
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"{number}.png")
    image = np.arange(rows) % images
    split = np.where(image < 0.4 * images, "test", "train")
    return pd.DataFrame({"image": [f"{n}.png" for n in image], "label": np.arange(rows) % classes, "split": split})


def packing(folder: Path, rows: pd.DataFrame | Path, **roles: Any) -> Work:
    columns = {"image": "image", "label": "label", "split": "split"}
    return partial(cbm_jobs.pack_table, rows, folder / "data", root=folder, quiet=True, **columns, **roles)


def bottleneck(folder: Path, rows: pd.DataFrame, concepts: int, values: list[str]) -> Path:
    answers = np.random.default_rng(0).choice(values, (len(rows), concepts))
    packing(folder, rows.join(pd.DataFrame(answers).add_prefix("c")), concepts="c*")()
    cbm_jobs.train("joint", folder / "data", folder / "run", TINY, quiet=True)
    return folder / "run"


def ungrouped_concepts(folder: Path, size: int) -> Work:
    run = bottleneck(folder, table(folder, 2500, 2500), size, ["0", "1"])
    return partial(cbm_jobs.intervene, run, orders=1, quiet=True)


def explained_concepts(folder: Path, size: int) -> Work:
    run = bottleneck(folder, table(folder, 100, 100), size, ["big", "medium", "small"])
    return partial(cbm_jobs.predict, run, folder / "0.png", explain=True, quiet=True)


def annotators(folder: Path, size: int) -> Work:
    rows = table(folder, 80_000, 80_000).assign(
        split="train", annotator=np.random.default_rng(0).permutation(80_000) % size
    )
    packing(folder, rows, privileged="annotator")()
    return partial(cbm_jobs.train, "tram", folder / "data", folder / "run", TINY, quiet=True)


def classes(folder: Path, size: int) -> Work:
    run = bottleneck(folder, table(folder, 30_000, 5000, size), 4, ["0", "1"])
    return partial(cbm_jobs.intervene, run, orders=1, quiet=True)


def notes(folder: Path, size: int) -> Work:
    return packing(
        folder, table(folder, size, 100).assign(note=[f"seen on day {n}" for n in range(size)]), concepts="*"
    )


def parquet_rows(folder: Path, size: int) -> Work:
    part = pa.table({name: pa.repeat(name, 10**6).dictionary_encode() for name in ("image", "label", "split")})
    with pq.ParquetWriter(folder / "table.parquet", part.schema) as writer:
        for _ in range(size // len(part)):
            writer.write_table(part)
    return packing(folder, folder / "table.parquet")


# The function that the size bears on is timed too, since a command has a fixed cost of some seconds.
CASES: dict[Callable[[Path, int], Work], tuple[int, int, Any, str]] = {
    ungrouped_concepts: (300, 3000, Interventions, "curve"),
    explained_concepts: (300, 600, results, "explain_one"),
    annotators: (500, 50_000, None, ""),
    classes: (2000, 20_000, Interventions, "curve"),
    notes: (4000, 40_000, None, ""),
    parquet_rows: (100_000_000, 200_000_000, None, ""),
}


def measure(case: Callable[[Path, int], Work], work: Work) -> str:
    keep_freed_memory()
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    *_, owner, name = CASES[case]
    inner, outcome = [], ""

    def timed(*arguments: Any) -> Any:
        started, result = time.perf_counter(), function(*arguments)
        inner.append(f", of which {name} {time.perf_counter() - started:.2f} s")
        return result

    if owner:
        function = getattr(owner, name)
        setattr(owner, name, timed)
    started = time.perf_counter()
    try:
        work()
    except UserError as refusal:
        outcome = f". Refused: {refusal}"
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return f"{time.perf_counter() - started:.1f} s{''.join(inner)}, {peak:,.0f} MB at most{outcome}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"Of {', '.join(case.__name__ for case in CASES)}. By default, all.")
    chosen = parser.parse_args().cases
    for case in (case for case in CASES if case.__name__ in chosen or not chosen):
        for size in CASES[case][:2]:
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
                print(f"{case.__name__}, {size:,}: {fresh.submit(measure, case, case(Path(folder), size)).result()}")


if __name__ == "__main__":
    main()
