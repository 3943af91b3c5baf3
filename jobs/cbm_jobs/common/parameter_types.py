"""Types for the parameters of public functions, which also tell the command line how to treat them.

This module must stay quick to import, because `cbm --help` uses it.
"""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

if TYPE_CHECKING:
    from cbm_core.storage.files import PathLike
else:
    PathLike = str | os.PathLike[str]  # the real one is slow to import


@dataclass(frozen=True)
class Shown:
    """How a parameter appears on the command line, and which values it accepts there."""

    metavar: str | None = None  # stands for the value in the help
    path: Literal["read", "written"] | None = None  # `cbm submit` checks that the cluster can reach such a path
    least: int | None = None
    most: int | None = None
    flag: str | None = None  # by default, the parameter's name with hyphens
    help: str | None = None  # by default, the parameter's entry in the docstring
    environment_variable: str | None = None  # gives the value if the flag is left out


RunPath = Annotated[PathLike, Shown("RUN", path="read")]
DataPath = Annotated[PathLike, Shown("DATA", path="read")]
InputFile = Annotated[PathLike, Shown("FILE", path="read")]
InputFolder = Annotated[PathLike, Shown("DIR", path="read")]
InputPath = Annotated[PathLike, Shown("PATH", path="read")]  # a file or a folder
OutputFile = Annotated[PathLike, Shown("FILE", path="written")]
OutputFolder = Annotated[PathLike, Shown("DIR", path="written")]

Column = Annotated[str, Shown("COLUMN")]
Name = Annotated[str, Shown("NAME")]
DecimalMark = Annotated[str, Shown("MARK")]
Glob = Annotated[str, Shown("GLOB")]
Grades = Annotated[str, Shown("LOW,…,HIGH")]
Seed = Annotated[int, Shown("N", least=0, most=2**32 - 1)]
Share = Annotated[float, Shown("SHARE")]
Port = Annotated[int, Shown("N", least=0, most=65535)]
RayAddress = Annotated[str, Shown("URL", environment_variable="RAY_API_SERVER_ADDRESS")]

SplitName = Literal["train", "val", "test"]
AnswerUse = Literal["evidence", "override"]

# These exist only on the command line.
AsJson = Annotated[bool, Shown(flag="--json", help="Print the result as one JSON document.")]
ASSIGNMENT = Shown("KEY=VALUE")
ConfigAssignment = Annotated[str, ASSIGNMENT]
