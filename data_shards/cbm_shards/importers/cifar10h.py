"""Imports CIFAR-10H (Peterson et al. 2019): people's labels for CIFAR-10's test images.

It is prepared as in Collier et al. 2022. As in those authors' code, CIFAR-10's training set is the test split.
"""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from cbm_core.errors import UserError, check_choice
from cbm_core.schema import PrivilegedKind
from cbm_shards.format.source import Source, natural_sorted
from cbm_shards.hashed_rng import permutation
from cbm_shards.importers.cifar_files import CifarOptions, CifarPart, find_file, read_cifar, relabelled_source
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable, parse_table, read_table

ANNOTATORS = ("paper", "all")
INDEX_HEADERS = ("cifar10_test_test_idx", "cifar10_test_set_idx")  # as the file spells it, and as its README does
ATTENTION_CHECK = -99999  # the image index of a trial that only tests attention
POOR_AGREEMENT = 0.85
ANNOTATORS_OF_EACH_KIND = 41
PRIVILEGED: dict[str, PrivilegedKind] = {
    "annotator": "categorical",
    "prior_annotations": "numeric",
    "reaction_ms": "numeric",
}


def import_cifar10h(source: Path, annotators: str, options: CifarOptions) -> Source:
    """Import CIFAR-10H, with each label's annotator, number of earlier annotations, and reaction time.

    Args:
        source: cifar10h-raw.csv, its zip file, or their folder.
        annotators: "paper" for the poor annotators and 41 others, or "all".
        options: Where CIFAR-10 is, the share of val, and the seed.

    Returns:
        The images and their annotations, ready to pack.
    """
    check_choice("--annotators", annotators, ANNOTATORS)
    path = find_file(source, "cifar10h-raw.csv", "cifar10h-raw.zip")
    table = _read_raw_table(path)
    cifar = read_cifar(options.cifar, path)
    rows = _parse_trials(table, cifar["test"], Problems(str(path)))
    warnings: list[str] = []
    if annotators == "paper":
        rows = rows[rows["annotator"].isin(_choose_annotators(rows, options.seed, warnings))]
    if negative := (rows["reaction_ms"] < 0).sum():
        warnings.append(f"{negative:,} reaction times are negative, and count as unknown.")
        rows = rows.assign(reaction_ms=rows["reaction_ms"].where(rows["reaction_ms"] >= 0))
    if unlabelled := len(cifar["test"].labels) - rows["position"].nunique():
        warnings.append(
            f"{unlabelled:,} of CIFAR-10's test images have no label from these annotators, and are left out."
        )
    return relabelled_source(rows, PRIVILEGED, cifar["test"], cifar["train"], options, warnings)


def _read_raw_table(path: Path) -> TextTable:
    """Read the CSV file `path`, or the one CSV file inside it if it is a zip file."""
    if path.suffix.lower() == ".npy":
        raise UserError(f"{path} holds totals, not who said what. Name cifar10h-raw.csv or its zip.")
    if path.suffix.lower() != ".zip":
        return read_table(path)
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(".csv") and "__MACOSX" not in name]
            if len(names) != 1:
                raise UserError(f"{path} should hold one CSV file, and holds {len(names)}.")
            return parse_table(archive.read(names[0]), path / names[0])
    except zipfile.BadZipFile as error:
        raise UserError(f"{path} is damaged: {error}.") from None


def _parse_trials(table: TextTable, images: CifarPart, problems: Problems) -> pd.DataFrame:
    """Return one row for each answer that is not an attention check, after checking it against `images`."""
    index = next((header for header in INDEX_HEADERS if header in table.headers), INDEX_HEADERS[0])
    headers = {"position": index, "label": "chosen_label", "truth": "true_label", "trial": "trial_index"}
    headers |= {"reaction_ms": "reaction_time"}
    table.require(["annotator_id", *headers.values()], problems)
    rows = pd.DataFrame(
        {
            name: cells.parse_numbers(table.column(header), "", problems, expected="a number")
            for name, header in headers.items()
        }
    )
    problems.raise_if_any()
    rows = rows.assign(annotator=table.column("annotator_id").astype(str))[rows["position"] != ATTENTION_CHECK]
    if rows.empty:
        raise UserError(f"{problems.origin} holds only attention checks.")

    def report(header: str, is_wrong: pd.Series, fault: str) -> None:
        cells.report_rows(table.column(header)[rows.index], is_wrong, f"{header} {fault}", "", problems)

    report(index, ~rows["position"].isin(range(len(images.labels))), "is not one of CIFAR-10's test images")
    report("chosen_label", ~rows["label"].isin(range(10)), "is not from 0 to 9")
    report("trial_index", rows["trial"].isna(), "is missing")
    report("trial_index", rows.duplicated(["annotator", "trial"]), "is repeated for its annotator")
    report("annotator_id", rows["annotator"] == "", "is missing")
    problems.raise_if_any()
    rows = rows.astype({"position": int, "label": int})
    report(
        "true_label",
        rows["truth"] != images.labels[rows["position"]],
        "differs from CIFAR-10's, so the files do not match",
    )
    problems.raise_if_any()
    # trial_index counts the attention checks too.
    return rows.assign(prior_annotations=rows.groupby("annotator")["trial"].rank(method="first") - 1)


def _choose_annotators(rows: pd.DataFrame, seed: int, warnings: list[str]) -> list[str]:
    """Return all annotators who agree with CIFAR-10 less than 85% of the time, and 41 others.

    The paper does not say which others it took, so we draw them with `seed`.
    """
    agreement = (rows["label"] == rows["truth"]).groupby(rows["annotator"]).mean()
    poor = list(agreement.index[agreement < POOR_AGREEMENT])
    others = np.array(natural_sorted(agreement.index[agreement >= POOR_AGREEMENT]))
    drawn = others[permutation(len(others), "annotators", seed)[:ANNOTATORS_OF_EACH_KIND]].tolist()
    if (len(poor), len(drawn)) != (ANNOTATORS_OF_EACH_KIND, ANNOTATORS_OF_EACH_KIND):
        warnings.append(
            f"Kept {len(poor)} annotators who agree with CIFAR-10 less than {POOR_AGREEMENT:.0%} of the time, and "
            f"{len(drawn)} others. The whole file gives {ANNOTATORS_OF_EACH_KIND} of each."
        )
    return [*poor, *drawn]
