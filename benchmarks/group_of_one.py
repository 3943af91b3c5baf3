"""Checks DDP and every collective in a process group of one rank, eager and compiled. One GPU is enough for this.

It uses NCCL on a GPU, and otherwise gloo. Each run must reach the weights of a run without a group. The network is a
ResNet-18, whose gradients fill several of DDP's buckets. So the compiler cuts it into several graphs, like ResNet-50.

Run: python benchmarks/group_of_one.py TABLE [KEY=VALUE]...
"""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch._dynamo.utils import counters
from training import pack_with_annotators

from cbm_core import load_model
from cbm_core.config_parsing import build_config, parse_overrides
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.training import train_run

SETTINGS = {"method.name": "tram", "backbone.name": "resnet18", "backbone.pretrained": False, "image_size": 64}
SETTINGS |= {"batch_size": 12, "epochs": 2, "drop_last": True, "augment": "crop-flip", "calibrate": False}
SETTINGS |= {"optimizer.name": "sgd", "optimizer.lr": 1e-5, "precision": "fp32", "deterministic": True}
LARGEST_GAP = 0.05  # as a share of what training changes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV with the columns image and synset")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    backend = "nccl" if device.type == "cuda" else "gloo"
    with tempfile.TemporaryDirectory() as folder:
        dataset = pack_with_annotators(arguments.table, "synset", Path(folder))
        settings = SETTINGS | parse_overrides(arguments.settings)
        settings["subset.fraction"] = min(1, 40 / dataset.split("train").images)

        def trained_weights(ranks: Ranks, changes: dict[str, object]) -> Tensor:
            run = Path(tempfile.mkdtemp(dir=folder))
            train_run(build_config(settings, changes), dataset.folder, run, run / "stages", Worker(ranks, 2))
            return torch.cat([weight.detach().flatten() for weight in load_model(run).predictor.parameters()])

        expected = trained_weights(Ranks(device=device), {})
        change = expected.dist(trained_weights(Ranks(device=device), {"optimizer.lr": 1e-20}))
        dist.init_process_group(backend, f"file://{folder}/ranks", world_size=1, rank=0)
        for compiles in (False, True):
            group = replace(Ranks.joined(device), communicates_alone=True)
            gap = expected.dist(trained_weights(group, {"compile": compiles})) / change
            graphs = counters["aot_autograd"]["total"]
            name = f"{backend}, compile={str(compiles).lower()}"
            print(f"{name}: the weights differ by {gap:.1e} of their change, with {graphs} graphs", flush=True)
            if not gap <= LARGEST_GAP:
                raise SystemExit("That is more than rounding explains.")
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
