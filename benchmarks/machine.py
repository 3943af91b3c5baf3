"""Prints the hardware and the library versions that the GPU benchmarks depend on. gpu_check.py runs it first.

Run: python benchmarks/machine.py [--allow-cpu]
"""

import argparse
import platform

import safetensors
import torch

from cbm_core.machine import usable_cores
from cbm_shards.images.crop_decoding import turbojpeg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allow-cpu", action="store_true", help="do not fail if there is no GPU")
    allows_cpu = parser.parse_args().allow_cpu
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU", f"and {usable_cores()} cores")
    print(f"Python {platform.python_version()}, PyTorch {torch.__version__}, libjpeg-turbo 3: {bool(turbojpeg())}")
    print(f"safetensors {safetensors.__version__}, which needs to be 0.8 or later to write without the GIL")
    if not (torch.cuda.is_available() or allows_cpu):
        raise SystemExit("PyTorch sees no GPU. --tiny checks the script without one.")


if __name__ == "__main__":
    main()
