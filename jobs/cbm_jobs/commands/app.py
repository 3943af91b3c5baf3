"""All the commands except those that send work to a cluster."""

import typer

from cbm_jobs.commands import analyses, concepts, data, models, noise, runs, sweeps

app = typer.Typer()
for family in (runs, sweeps, data, concepts, models, analyses, noise):
    app.add_typer(family.app)
