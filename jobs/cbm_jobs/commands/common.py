"""Arguments and output that several commands share."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from cbm_core.plugins.loading import load_plugin


def _load_plugins(plugins: list[str] | None) -> list[str] | None:
    for plugin in plugins or ():
        load_plugin(plugin)
    return plugins


Plugins = Annotated[
    list[str] | None,
    Option(
        "--plugin",
        metavar="FILE_OR_MODULE",
        callback=_load_plugins,
        help="Load your own method, backbone, augmentation or metric. Repeatable.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document on standard output.")]
Workers = Annotated[int, Option(metavar="N", help="Data-parallel workers. More than one runs on Ray Train.")]
Cpus = Annotated[int | None, Option(metavar="N", help="By default, an equal share of the machine's cores.")]
Gpus = Annotated[float | None, Option(metavar="N", help="By default 1 if this machine has a GPU, else 0.")]
Run = Annotated[str, Argument(metavar="RUN", help="A finished run's folder.")]
OtherData = Annotated[str | None, Option("--data", metavar="DATA", help="By default, the run's own data.")]
SplitName = Annotated[str, Option(metavar="NAME", help="train, val or test.")]
Annotator = Annotated[
    str | None, Option(metavar="COL", help="The privileged column of annotators, if its name does not say so.")
]
AnswersFile = Annotated[
    str | None, Option(metavar="FILE", help="A table of images, and people's answers about their concepts.")
]
Sheet = Annotated[str | None, Option(metavar="NAME", help="Of a workbook, if several have the columns.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Such as cp1250, if the detected one is wrong.")]
Decimal = Annotated[str | None, Option(metavar="MARK", help="The decimal mark, `.` or `,`, if in doubt.")]
Seed = Annotated[int, Option(metavar="N", min=0, max=2**32 - 1, help="For the random draws.")]
Out = Annotated[str, Option(metavar="DATA", help="A new folder for the data set.")]
SkipBadImages = Annotated[bool, Option("--skip-bad-images", help="List and leave out images that cannot be read.")]
MaxSide = Annotated[int | None, Option(metavar="N", help="Shrink larger images to this longest side.")]


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def show_summary(data: str, summary: dict[str, Any], as_json: bool) -> None:
    from cbm_jobs.data.inspection import print_summary

    print_json(summary) if as_json else print_summary(data, summary)
