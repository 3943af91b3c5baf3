"""Compares the audit with cleanlab, and the consensus with crowd-kit, on the labels of real annotators.

It needs the `peers` extra. DATA is a folder with cifar100n/labels.csv and cifar10/human-annotators.csv. Their column
`true_label` is used only for scoring.

Run: python benchmarks/noisy_labels.py audit|judges|consensus DATA OUT
"""

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold

import cbm_jobs
from cbm_core import load_model
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.features import FeatureStage
from cbm_shards.format.dataset import Dataset

SEEDS = (0, 1, 2)
FROZEN = {
    "backbone.name": "resnet18.a1_in1k",
    "backbone.frozen": True,
    "head_fit": "steps",
    "backbone.dense": 256,
    "augment": "none",
    "image_size": 112,
    "precision": "fp32",
}
ONE_CORE: dict[str, Any] = {"cpus_per_worker": 1, "quiet": True}
MIN_LABELS_PER_ANNOTATOR = 20
Scores = dict[str, list[dict[str, float]]]


def pack_once(rows: pd.DataFrame, source: Path, out: Path, privileged: list[str]) -> Path:
    """Pack the rows, whose images lie in `source`, unless `out` has them already. Return `out`."""
    if not (out / "manifest.json").exists():
        out.parent.mkdir(parents=True, exist_ok=True)
        rows.assign(image=[str(source.absolute() / name) for name in rows["image"]]).to_csv(
            table := out.with_suffix(".csv")
        )
        cbm_jobs.pack_table(
            table, out, image="image", label="label", split="split", privileged=privileged, val_fraction=0, quiet=True
        )
    return out


def train_baseline(data: Path, seed: int, out: Path) -> Path:
    """Train a head on a frozen backbone for one epoch, and return the run's folder."""
    run = out / f"{data.name}-{seed}"
    cbm_jobs.train("baseline", data, run, {**FROZEN, "epochs": 1, "seed": seed}, stages=out / "stages", **ONE_CORE)
    return run


def held_out_probabilities(run: Path, data: Path, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return each image's label, and cross-validated probabilities of shape (images, classes).

    As in cleanlab's tutorials, they come from logistic regression, here on the run's features. Its C is the one that
    fits the given labels best.
    """
    model = load_model(run)
    dataset = Dataset(data)
    stage = FeatureStage(
        model.predictor.encoder, model.config, dataset, "train", run.parent / "stages", Worker(Ranks(), 1)
    )
    features = np.array(stage.features())
    rows = dataset.samples("train").annotations
    features = (features - features.mean(0)) / (features.std(0) + 1e-6)

    def cross_validate(strength: float, folds: int) -> np.ndarray:
        p = np.full((len(features), len(dataset.schema.label.classes)), np.nan)
        for train, held_out in list(KFold(5, shuffle=True, random_state=seed).split(features))[:folds]:
            head = LogisticRegression(C=strength, max_iter=50).fit(features[train], rows.label[train])
            p[held_out] = 1e-6
            p[np.ix_(held_out, head.classes_)] += head.predict_proba(features[held_out])
        return p / p.sum(1, keepdims=True)

    strength = max(
        (0.003, 0.01, 0.03),
        key=lambda value: np.nanmean(np.log(cross_validate(value, 1)[np.arange(len(features)), rows.label])),
    )
    return pd.DataFrame({"image": dataset.image_names("train").to_pylist(), "code": rows.label}), cross_validate(
        strength, 5
    )


def score_audit(found: pd.DataFrame, truth: pd.DataFrame, count: float) -> dict[str, float]:
    """Score an audit's table `found`, and its estimated `count` of wrong labels, against the true labels."""
    rows = found.assign(image=found["image"].str.extract(r"(images/[^/]+)$")[0]).merge(
        truth, on="image", suffixes=("_found", "")
    )
    is_wrong = rows["label"] != rows["true_label"]
    by_annotator = rows.assign(wrong=is_wrong).groupby("annotator")[["score", "wrong"]].agg("mean")
    by_annotator = by_annotator[
        rows["annotator"].value_counts().reindex(by_annotator.index) >= MIN_LABELS_PER_ANNOTATOR
    ]
    result = {"wrong, estimated": count / len(rows), "wrong, truly": is_wrong.mean()}
    if is_wrong.any():
        result["AUROC"] = roc_auc_score(is_wrong, rows["score"])
        if len(by_annotator) > 50:
            result["annotators' rank correlation"] = by_annotator["score"].corr(by_annotator["wrong"], "spearman")
    if "confidence" in rows and is_wrong.any():
        disputed = rows[rows["suggested"] != rows["label"]]
        result["suggestions right, estimated"] = disputed["confidence"].mean()
        result["suggestions right, truly"] = (disputed["suggested"] == disputed["true_label"]).mean()
    return result


def compare_audits(source: Path, out: Path) -> Scores:
    """Score `cbm audit` and cleanlab on all of CIFAR-100N, on a tenth, with shuffled names, and on the true labels."""
    from cleanlab.count import num_label_issues
    from cleanlab.rank import get_label_quality_scores

    table = pd.read_csv(source / "labels.csv")
    scores = defaultdict(list)
    columns = ["annotator", "batch_seconds"]
    table = table[table["split"] == "train"]
    whole = pack_once(table, source, out / "whole", columns)
    for seed in SEEDS:
        tenth = table.sample(frac=0.1, random_state=seed)
        shuffled = table.assign(**{name: table[name].sample(frac=1, random_state=seed).to_numpy() for name in columns})
        clean = table.assign(label=table["true_label"])
        sets = {
            "all": (table, whole),
            "all, names shuffled": (table, pack_once(shuffled, source, out / f"shuffled{seed}", columns)),
            "a tenth": (tenth, pack_once(tenth, source, out / f"tenth{seed}", columns)),
            "the true labels": (clean, pack_once(clean, source, out / "clean", columns)),
        }
        for name, (truth, data) in sets.items():
            run = train_baseline(data, seed, out)
            started = time.perf_counter()
            result = cbm_jobs.audit(run, run / "audit.csv", **ONE_CORE)
            extras = {"seconds": time.perf_counter() - started}
            if name == "all":
                right = (table["label"] == table["true_label"]).groupby(table["annotator"]).mean()
                extras["intervals that hold"] = statistics.fmean(
                    annotator["low"] <= right[annotator["annotator"]] <= annotator["high"]
                    for annotator in result["annotators"]
                    if annotator["rows"] >= MIN_LABELS_PER_ANNOTATOR
                )
            scores[f"{name}: cbm audit"].append(
                score_audit(pd.read_csv(run / "audit.csv"), truth, result["wrong"]) | extras
            )
            if "shuffled" not in name:
                started = time.perf_counter()
                rows, p = held_out_probabilities(run, data, seed)
                rows["score"] = 1 - get_label_quality_scores(rows["code"].to_numpy(int), p)
                count = num_label_issues(rows["code"].to_numpy(int), p)
                scores[f"{name}: cleanlab"].append(
                    score_audit(rows, truth, count) | {"seconds": time.perf_counter() - started}
                )
    return scores


def compare_judges(source: Path, out: Path) -> Scores:
    """Score the audit of a fine-tuned network on a tenth of the labels: by default, and with three folds."""
    table = pd.read_csv(source / "labels.csv")
    scores = defaultdict(list)
    tuned = {"image_size": 64, "augment": "flip", "epochs": 5, "precision": "fp32"}
    for seed in SEEDS:
        tenth = table[table["split"] == "train"].sample(frac=0.1, random_state=seed)
        data = pack_once(tenth, source, out / f"tenth{seed}", ["annotator", "batch_seconds"])
        run = out / f"tuned{seed}"
        cbm_jobs.train("baseline", data, run, {**tuned, "seed": seed}, **ONE_CORE)
        for name, folds in {"the default": None, "3 folds": 3}.items():
            started = time.perf_counter()
            result = cbm_jobs.audit(run, run / "audit.csv", folds=folds, parallel=1, **ONE_CORE)
            extras = {"seconds": time.perf_counter() - started}
            scores[name].append(score_audit(pd.read_csv(run / "audit.csv"), tenth, result["wrong"]) | extras)
    return scores


def compare_consensus(source: Path, out: Path) -> Scores:
    """Score the methods of `cbm consensus` and of crowd-kit on CIFAR-10's annotators."""
    from crowdkit import aggregation

    table = pd.read_csv(source / "human-annotators.csv")
    scores = defaultdict(list)
    table = table[table["split"] == "train"].astype({"annotator": int})
    truth = table.groupby("image")["true_label"].first()
    columns = ["annotator", "prior_annotations", "reaction_ms", "confidence"]

    def score_consensus(name: str, data: Path, **options: Any) -> None:
        result = cbm_jobs.consensus(data, out / "consensus.csv", **options, **ONE_CORE)
        found = pd.read_csv(out / "consensus.csv")
        right = found["label"] == found["image"].str.extract(r"(images/[^/]+)$")[0].map(truth)
        scores[name].append(
            {"right": right.mean()}
            | ({"right, estimated": 1 - result["wrong"] / len(found)} if result["wrong"] else {})
        )

    data = pack_once(table, source, out / "people", columns)
    score_consensus("cbm: majority", data, method="majority")
    score_consensus("cbm: Dawid–Skene, with names alone", pack_once(table, source, out / "named", ["annotator"]))
    score_consensus("cbm: Dawid–Skene", data)
    for seed in SEEDS:
        score_consensus("cbm: with the model", data, run=train_baseline(data, seed, out))
        shuffled = table.assign(annotator=table["annotator"].sample(frac=1, random_state=seed).to_numpy())
        score_consensus(
            "cbm: Dawid–Skene, names shuffled", pack_once(shuffled, source, out / f"people-shuffled{seed}", columns)
        )
    answers = table.rename(columns={"image": "task", "annotator": "worker"})[["task", "worker", "label"]]
    for name in ("MajorityVote", "Wawa", "DawidSkene", "OneCoinDawidSkene", "GLAD", "MMSR", "MACE", "ZeroBasedSkill"):
        kind = type(name, (getattr(aggregation, name), BaseEstimator), {})  # some fail on a new scikit-learn without it
        found = kind().fit_predict(answers)
        scores[f"crowd-kit: {name}"].append({"right": (found == truth[found.index]).mean()})
    return scores


def print_table(scores: Scores) -> None:
    columns = list(dict.fromkeys(name for runs in scores.values() for name in runs[0]))
    print(f"| | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    for row, runs in scores.items():
        cells = {name: f"{statistics.fmean(run[name] for run in runs):.3f}" for name in runs[0]}
        print(f"| {row} | {' | '.join(cells.get(name, '') for name in columns)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = {"audit": compare_audits, "judges": compare_judges, "consensus": compare_consensus}
    parser.add_argument("table", choices=list(jobs))
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    folder = "cifar10" if arguments.table == "consensus" else "cifar100n"
    print_table(jobs[arguments.table](arguments.data / folder, arguments.out))


if __name__ == "__main__":
    main()
