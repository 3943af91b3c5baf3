"""The command that revises a model."""

import sys

import cbm_jobs
from cbm_jobs.common.commands import Options, command, print_json
from cbm_jobs.common.parameter_types import AsJson


@command(
    "revise",
    function="revise",
    example="cbm revise runs/birds --strike 'black cap' --out runs/revised",
    arguments=["run"],
    takes_plugins=True,
)
def revise(options: Options, as_json: AsJson = False) -> None:
    """Strike out concepts, balance groups or add classes, as a new run."""
    from cbm_jobs.common.tables import print_metrics

    metrics = cbm_jobs.revise(**options)
    if as_json:
        print_json(metrics)
    else:
        print_metrics("split", metrics)
    print(f"\nThe model is in {options['out']}.", file=sys.stderr)
