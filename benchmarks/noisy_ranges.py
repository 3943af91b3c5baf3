"""Measures whether the audit's ranges, intervals and confidences hold, on four sets of real people's answers.

The true labels are used only for scoring, and as the reviewer's verdicts in simulated reviews. For the birds' concepts,
the truth is the value of the species. DATA is a folder with cifar100n/, labelme/, cifar10/ and birds/.

Run: python benchmarks/noisy_ranges.py DATA OUT
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import cbm_jobs
from cbm_core.label_noise.spot_check import NO_VERDICT, SAMPLE_SIZE, estimate_wrong_total, priority_sampling_keys
from cbm_jobs.label_noise.spot_checks import reviewed_items

TABLES = {
    "labelme": "labelme/labels.csv",
    "cifar10s": "cifar10/human-annotators.csv",
    "birds": "birds/crowd-answers.csv",
    "cifar100n": "cifar100n/labels.csv",
}
SETTINGS = {
    "backbone.name": "resnet18.a1_in1k",
    "backbone.frozen": True,
    "head_fit": "steps",
    "image_size": 112,
    "precision": "fp32",
    "epochs": 1,
}
ONE_CORE: dict[str, Any] = {"cpus_per_worker": 1, "quiet": True}
MAX_USEFUL_WIDTH = 0.15


def pack_and_train(name: str, source: Path, out: Path) -> pd.Series:
    """Pack the training answers and train `out/run` on them. Return the truth, by image or by image and concept."""
    table = pd.read_csv(path := source / TABLES[name])
    if name == "birds":
        species = pd.read_csv(path.with_name("labels.csv"), index_col="image").loc[table["image"]]
        table = pd.concat([table, species["species"].reset_index(drop=True)], axis=1)
        roles = {"label": "species", "concepts": "has_*"}
        truth = species.filter(like="has_").rename_axis(columns="concept").stack().astype(str)
    else:
        table = table[table["split"] == "train"]
        roles = {"label": "label", "privileged": "annotator"}
        truth = table.groupby("image")["true_label"].first()
    if not (out / "data/manifest.json").exists():
        table = pd.concat(
            [table.drop(columns="split", errors="ignore"), pd.Series("train", table.index, name="split")], axis=1
        )
        cbm_jobs.pack_table(
            table, out / "data", image="image", split="split", root=path.parent, val_fraction=0, **roles, quiet=True
        )
    cbm_jobs.train("joint" if name == "birds" else "baseline", out / "data", out / "run", SETTINGS, **ONE_CORE)
    return truth.rename("truth")


def simulate_reviews(rows: pd.DataFrame, given: str, count: int) -> dict[str, float]:
    """Simulate `count` reviews of the column `given`, each of a new random sample, and summarise their intervals."""
    items = reviewed_items(rows.assign(verdict=rows["truth"], is_settled=False, random=0.0), given)
    random = np.random.default_rng(0)
    wrong = (rows[given] != rows["truth"]).sum()
    ends = []
    for _ in range(count):
        draw = priority_sampling_keys(random.random(len(items.draw)), items.votes.sum(1))
        is_drawn = draw < np.partition(draw, SAMPLE_SIZE)[SAMPLE_SIZE]
        checked = estimate_wrong_total(items._replace(draw=draw, verdict=np.where(is_drawn, items.verdict, NO_VERDICT)))
        ends.append((checked.low, checked.high))
    low, high = np.array(ends).T
    widths = (high - low) / len(rows)
    return {
        "reviews that hold": ((low <= wrong) & (wrong <= high)).mean(),
        "mean width": widths.mean(),
        "largest width": widths.max(),
        "reviews within 15 points": (widths <= MAX_USEFUL_WIDTH).mean(),
    }


def measure(name: str, source: Path, out: Path, reviews: int) -> dict[str, float]:
    """Audit one set, review its marked rows by the truth, and audit it again."""
    truth = pack_and_train(name, source, out)
    is_birds = name == "birds"
    table = out / ("audit-concepts.csv" if is_birds else "audit.csv")
    given = "value" if is_birds else "label"
    table.unlink(missing_ok=True)

    def run_audit() -> tuple[dict[str, Any], dict[str, Any]]:
        result = cbm_jobs.audit(out / "run", out / "audit.csv", **ONE_CORE)
        return result, result["concepts"] if is_birds else result

    result, size = run_audit()
    rows = pd.read_csv(table, dtype=dict.fromkeys([given, "suggested", "annotator"], str))
    rows = rows.join(truth, on=list(truth.index.names))
    is_wrong = rows[given] != rows["truth"]
    is_right = rows["suggested"] == rows["truth"]
    figures = {"truly wrong": is_wrong.mean(), "low": size["low"] / len(rows), "high": size["high"] / len(rows)}
    if is_birds:
        wrong = is_wrong.groupby(rows["concept"]).sum()
        holds = [row["low"] <= wrong[row["concept"]] <= row["high"] for row in size["by_concept"]]
        figures["concepts' ranges that hold"] = np.mean(holds)
    else:
        right = (~is_wrong).groupby(rows["annotator"]).mean()
        holds = [row["low"] - 1e-9 <= right[row["annotator"]] <= row["high"] + 1e-9 for row in result["annotators"]]
        is_disputed = rows["suggested"] != rows[given]
        is_first = ~rows["image"].duplicated()
        figures |= {
            "annotators' intervals that hold": np.mean(holds),
            "suggestions' confidence": rows["confidence"][is_disputed].mean(),
            "suggestions that are right": is_right[is_disputed].mean(),
            "consensus' confidence": rows["confidence"][is_first].mean(),
            "consensus that is right": is_right[is_first].mean(),
        }
    rows.assign(reviewed=rows["truth"].where(rows["spot_check"].notna())).drop(columns="truth").to_csv(
        table, index=False
    )
    _, size = run_audit()
    figures |= {f"{end} after the review": size[end] / len(rows) for end in ("low", "high")}
    return figures | {"verdicts": size["reviewed"]} | simulate_reviews(rows, given, reviews)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sets", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--reviews", type=int, default=500, help="how many simulated reviews to draw")
    arguments = parser.parse_args()
    for name in arguments.sets:
        figures = measure(name, arguments.data, arguments.out / name, arguments.reviews)
        print(json.dumps({"set": name} | {key: round(float(value), 4) for key, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
