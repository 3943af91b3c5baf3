"""Checks DDP and every collective in a process group of one rank, eager and compiled. One GPU is enough for this.

It uses NCCL on a GPU, and otherwise gloo. Each run must reach the weights of a run without a group.

Run: python benchmarks/group_of_one.py TABLE
"""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from training import pack_with_annotators

from cbm_core.config_parsing import build_config
from cbm_core.ranks import Ranks, Worker
from cbm_core.storage.tensor_files import Tensors, load_tensors
from cbm_distributed.worker.training import train_run

SETTINGS = {"method.name": "tram", "backbone.name": "small-cnn", "image_size": 32, "batch_size": 12, "epochs": 2}
SETTINGS |= {"optimizer.name": "sgd", "precision": "fp32", "deterministic": True, "augment": "crop-flip"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV with the columns image and synset")
    table = parser.parse_args().table
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.backends.cudnn.allow_tf32 = False
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    backend = "nccl" if device.type == "cuda" else "gloo"
    with tempfile.TemporaryDirectory() as folder:
        dataset = pack_with_annotators(table, "synset", Path(folder))
        fraction = min(1, 40 / dataset.split("train").images)  # three full batches and a short one

        def trained_weights(is_grouped: bool, compiles: bool) -> Tensors:
            run = Path(folder, f"{is_grouped}-{compiles}")
            config = build_config(SETTINGS, {"compile": compiles, "subset.fraction": fraction})
            ranks = replace(Ranks.joined(device), communicates_alone=True) if is_grouped else Ranks(device=device)
            train_run(config, dataset.folder, run, run / "stages", Worker(ranks, 2))
            return load_tensors(run / "model.safetensors")

        expected = trained_weights(is_grouped=False, compiles=False)
        dist.init_process_group(backend, f"file://{folder}/ranks", world_size=1, rank=0)
        for compiles in (False, True):
            found = trained_weights(is_grouped=True, compiles=compiles)
            gap = max((found[name] - expected[name]).abs().max().item() for name in expected)
            print(f"{backend}, compile={str(compiles).lower()}: the weights differ by at most {gap:.1e}", flush=True)
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
