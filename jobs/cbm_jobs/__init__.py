"""The jobs behind the `cbm` command, as functions. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING

from cbm_core.exports import lazy_exports

if TYPE_CHECKING:
    from cbm_jobs.auditing import audit
    from cbm_jobs.comparing import compare
    from cbm_jobs.delivery import deliver
    from cbm_jobs.demo import run_demo
    from cbm_jobs.evaluation import evaluate
    from cbm_jobs.exporting import export
    from cbm_jobs.inspection import inspect
    from cbm_jobs.intervention import intervene
    from cbm_jobs.packing import (
        pack_cifar10h,
        pack_cifar10n,
        pack_cub,
        pack_imagenet,
        pack_imagenet_pi,
        pack_oai,
        pack_table,
        pack_webdataset,
    )
    from cbm_jobs.prediction import predict
    from cbm_jobs.probing import probe
    from cbm_jobs.relabelling import relabel
    from cbm_jobs.remote.ray_job import render_ray_job
    from cbm_jobs.reporting import report
    from cbm_jobs.reproduction import reproduce
    from cbm_jobs.submitting import submit
    from cbm_jobs.sweeping import sweep
    from cbm_jobs.training import train
    from cbm_jobs.ui import serve_ui

__all__ = [
    "audit",
    "compare",
    "deliver",
    "evaluate",
    "export",
    "inspect",
    "intervene",
    "pack_cifar10h",
    "pack_cifar10n",
    "pack_cub",
    "pack_imagenet",
    "pack_imagenet_pi",
    "pack_oai",
    "pack_table",
    "pack_webdataset",
    "predict",
    "probe",
    "relabel",
    "render_ray_job",
    "report",
    "reproduce",
    "run_demo",
    "serve_ui",
    "submit",
    "sweep",
    "train",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "audit": "auditing",
        "compare": "comparing",
        "deliver": "delivery",
        "evaluate": "evaluation",
        "export": "exporting",
        "inspect": "inspection",
        "intervene": "intervention",
        "pack_cifar10h": "packing",
        "pack_cifar10n": "packing",
        "pack_cub": "packing",
        "pack_imagenet": "packing",
        "pack_imagenet_pi": "packing",
        "pack_oai": "packing",
        "pack_table": "packing",
        "pack_webdataset": "packing",
        "predict": "prediction",
        "probe": "probing",
        "relabel": "relabelling",
        "render_ray_job": "remote.ray_job",
        "report": "reporting",
        "reproduce": "reproduction",
        "run_demo": "demo",
        "serve_ui": "ui",
        "submit": "submitting",
        "sweep": "sweeping",
        "train": "training",
    },
)
