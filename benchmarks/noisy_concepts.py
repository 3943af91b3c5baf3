"""Measures the audit of concepts that real people gave, and TRAM-CBM against its shuffled control.

DATA is a folder with birds/ (CUB's crowd answers and certainties) and blood-cells/ (a second annotator).

Run: python benchmarks/noisy_concepts.py birds|blood-cells DATA OUT
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.metrics import roc_auc_score

import cbm_jobs

SEEDS = (0, 1, 2)
FROZEN = {
    "backbone.name": "resnet18.a1_in1k",
    "backbone.frozen": True,
    "head_fit": "steps",
    "backbone.dense": 256,
    "augment": "none",
    "precision": "fp32",
    "image_size": 112,
}
ROWS = {"joint": {}, "tram-cbm": {}, "tram-cbm shuffled": {"privileged.control": "shuffle"}}
ONE_CORE: dict[str, Any] = {"cpus_per_worker": 1, "quiet": True}


def read_birds(source: Path) -> tuple[pd.DataFrame, dict[str, Any], pd.DataFrame]:
    """Return the rows to pack, the roles of their columns, and the reference concepts by image.

    Train and val have the crowd's answers, with each group's certainty. Test has the concepts of the species.
    """
    table, answers = (pd.read_csv(source / name, index_col="image") for name in ("labels.csv", "crowd-answers.csv"))
    images, names = (
        pd.read_csv(source / "cub-files" / name, sep=" ", header=None, index_col=0)[1]
        for name in ("images.txt", "attributes.txt")
    )
    lines = pd.read_csv(source / "cub-files/image_attribute_labels.partial.txt.gz", sep=" ", header=None)
    by = ["images/" + lines[0].map(images), "certainty of " + lines[1].map(names).str.partition("::")[0]]
    answered = answers.join(table[["species", "split"]]).join(lines[3].groupby(by).max().unstack())
    roles = {"label": "species", "concepts": "has_*", "privileged": "certainty of *"}
    return pd.concat([answered, table[table["split"] == "test"]]).rename_axis("image").reset_index(), roles, table


def read_blood_cells(source: Path) -> tuple[pd.DataFrame, dict[str, Any], pd.DataFrame]:
    """Like `read_birds`. Train has the rows of two annotators, and the second is the reference."""
    first, second = (pd.read_csv(source / name) for name in ("labels.csv", "second-opinions.csv"))
    rows = pd.concat([first.assign(annotator="first"), second[second["split"] == "train"].assign(annotator="second")])
    return rows, {"label": "cell_type", "concepts": "*", "privileged": "annotator"}, second.set_index("image")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["birds", "blood-cells"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    source = arguments.data / arguments.table
    out = arguments.out
    is_birds = arguments.table == "birds"
    rows, roles, reference = read_birds(source) if is_birds else read_blood_cells(source)

    def pack_and_train(row: str, name: str, table: pd.DataFrame, seed: int) -> tuple[Path, dict[str, float]]:
        if not (out / name / "manifest.json").exists():
            cbm_jobs.pack_table(table, out / name, image="image", split="split", root=source, **roles, quiet=True)
        run = out / f"{name}-{row.replace(' ', '-')}-{seed}"
        settings = {**FROZEN, **ROWS[row], "seed": seed}
        return run, cbm_jobs.train(row.split()[0], out / name, run, settings, stages=out / "stages", **ONE_CORE)["test"]

    print("| recipe | accuracy | concept error |\n| --- | --- | --- |")
    for row in ROWS:
        tests = [pack_and_train(row, "all", rows, seed)[1] for seed in SEEDS]
        cells = ([test[name] for test in tests] for name in ("accuracy", "concept_error"))
        texts = [f"{statistics.fmean(values):.3f} ± {statistics.stdev(values):.3f}" for values in cells]
        print(f"| {row} | {' | '.join(texts)} |")

    run = pack_and_train("joint", "all", rows, 0)[0]
    print("\nAgreement:", cbm_jobs.audit(run, out / "audit.csv", **ONE_CORE)["concepts"]["agreement"])
    if not is_birds:  # the second annotator is the reference, so the audit must not see their rows
        if not (out / "first").exists():
            cbm_jobs.clean(out / "all", out / "first", drop_annotators="second", quiet=True)
        cbm_jobs.audit(run, out / "audit.csv", data=out / "first", **ONE_CORE)
    found = pd.read_csv(out / "audit-concepts.csv", dtype={"value": str})
    found = found.join(reference.stack().astype(str).rename("reference"), on=["image", "concept"]).dropna(
        subset="reference"
    )
    differs = found["value"] != found["reference"].replace({"yes": "1", "no": "0"})
    print(f"Of {len(found):,} values, {differs.mean():.3f} differ from the reference.")
    print(
        f"Their mean score is {found['score'].mean():.3f}, and its AUROC {roc_auc_score(differs, found['score']):.3f}."
    )


if __name__ == "__main__":
    main()
