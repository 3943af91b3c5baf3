"""The commands that send work to a cluster."""

from datetime import datetime, timedelta
from time import time
from typing import Annotated

import typer
from typer import Argument, Option

import cbm_jobs
from cbm_jobs.commands.common import Json, print_json

app = typer.Typer()
jobs = typer.Typer(no_args_is_help=True, help="List, follow and stop the jobs on a Ray cluster.")
k8s = typer.Typer(no_args_is_help=True, help="Write manifests for Kubernetes.")
app.add_typer(jobs, name="jobs")
app.add_typer(k8s, name="k8s")

Address = Annotated[
    str,
    Option(metavar="URL", envvar="RAY_API_SERVER_ADDRESS", help="Of Ray's dashboard. The token is in RAY_AUTH_TOKEN."),
]
Command = Annotated[
    list[str], Argument(metavar="-- COMMAND...", help="Such as train tram --data s3://... --out s3://...")
]
Job = Annotated[str, Argument(metavar="JOB", help="Its id, as `cbm jobs list` shows it.")]


@app.command()
def submit(
    command: Command,
    address: Address,
    detach: Annotated[bool, Option("--detach", help="Return once it is sent.")] = False,
    as_json: Json = False,
) -> None:
    """Run any command on a Ray cluster, follow its logs, and exit with its status."""
    job = cbm_jobs.submit(address, command, detach=detach)
    if as_json:
        print_json(job)
    elif detach:
        print(job["id"])
    raise typer.Exit(job["exit_status"] or 0)


@jobs.command("list")
def list_jobs(address: Address, as_json: Json = False) -> None:
    """Show the jobs, the newest last."""
    from cbm_distributed.launch.ray_jobs import RayJobs
    from cbm_jobs.output.tables import print_table

    found = RayJobs(address).all()
    if as_json:
        print_json(found)
        return
    rows = []
    for job in found:
        started = job["started"] or time()
        took = timedelta(seconds=round((job["ended"] or time()) - started))
        rows.append([job["id"], job["status"], f"{datetime.fromtimestamp(started):%d %b %H:%M}", took, job["command"]])
    print_table(["job", "status", "started", "took", "command"], rows)


@jobs.command()
def logs(
    job: Job,
    address: Address,
    follow: Annotated[bool, Option("--follow", "-f", help="Until it ends, and exit with its status.")] = False,
) -> None:
    """Print a job's output."""
    from cbm_distributed.launch.ray_jobs import RayJobs

    if follow:
        raise typer.Exit(RayJobs(address).follow(job, lambda text: print(text, end="", flush=True))["exit_status"])
    print(RayJobs(address).logs(job), end="")


@jobs.command()
def stop(job: Job, address: Address) -> None:
    """Have a job save a checkpoint and end. Submitting the same command again resumes it."""
    from cbm_distributed.launch.ray_jobs import RayJobs

    print(f"{job} {RayJobs(address).stop(job)['status']}.")


@k8s.command()
def render(
    command: Command,
    image: Annotated[str, Option(metavar="NAME", help="Built from k8s/Dockerfile.")],
    nodes: Annotated[int, Option(metavar="N", help="Worker pods.")] = 1,
    gpus: Annotated[int, Option(metavar="N", help="For each node, or 0.")] = 1,
    cpus: Annotated[int | None, Option(metavar="N", help="Of one machine. By default 8 for each GPU.")] = None,
    memory_gb: Annotated[int | None, Option(metavar="N", help="Of one machine. By default 4 for each CPU.")] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="By default, made from the command.")] = None,
    namespace: Annotated[str, Option(metavar="NAME", help="Where k8s/base is applied.")] = "cbm",
    claim: Annotated[str | None, Option(metavar="PVC:PATH", help="A shared volume to mount on every pod.")] = None,
    service_account: Annotated[
        str | None, Option(metavar="NAME", help="The pods run as this, in place of k8s/base's cbm-tram.")
    ] = None,
    cache_gb: Annotated[
        int | None, Option(metavar="N", help="A pod's disk for shards and FFCV's file. By default 40.")
    ] = None,
) -> None:
    """Print a RayJob that runs a command, with its workers and GPUs set to match the nodes."""
    import yaml

    manifests = cbm_jobs.render_ray_job(
        command,
        image,
        nodes=nodes,
        gpus=gpus,
        cpus=cpus,
        memory_gb=memory_gb,
        name=name,
        namespace=namespace,
        claim=claim,
        service_account=service_account,
        cache_gb=cache_gb,
    )
    print(yaml.safe_dump_all(manifests, sort_keys=False, width=10**6), end="")
