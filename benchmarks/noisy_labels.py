"""The audit against cleanlab, and the consensus against crowd-kit, on real annotators. `true_label` only scores.

They need the `peers` extra. DATA is a folder with cifar100n/labels.csv and cifar10/human-annotators.csv.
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
FROZEN = {"backbone.frozen": True, "backbone.dense": 256, "augment": "none", "image_size": 112, "precision": "fp32"}
ALONE: dict[str, Any] = {"cpus_per_worker": 1, "quiet": True}
FEWEST_LABELS = 20
Scores = dict[str, list[dict[str, float]]]


def packed(rows: pd.DataFrame, source: Path, out: Path, privileged: list[str]) -> Path:
    if not (out / "manifest.json").exists():
        out.parent.mkdir(parents=True, exist_ok=True)
        rows.assign(image=[str(source.absolute() / name) for name in rows["image"]]).to_csv(
            table := out.with_suffix(".csv")
        )
        cbm_jobs.pack_table(
            table, out, image="image", label="label", split="split", privileged=privileged, val_fraction=0, quiet=True
        )
    return out


def trained(data: Path, seed: int, out: Path) -> Path:
    run = out / f"{data.name}-{seed}"
    cbm_jobs.train("baseline", data, run, {**FROZEN, "epochs": 1, "seed": seed}, stages=out / "stages", **ALONE)
    return run


def held_out_probabilities(run: Path, data: Path, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """As cleanlab's tutorials get them, from the run's own features. Its C is the best for the labels as given."""
    model, dataset = load_model(run), Dataset(data)
    stage = FeatureStage(
        model.predictor.encoder, model.config, dataset, "train", run.parent / "stages", Worker(Ranks(), 1)
    )
    features, rows = np.array(stage.features()), dataset.samples("train").annotations
    features = (features - features.mean(0)) / (features.std(0) + 1e-6)

    def fitted(strength: float, folds: int) -> np.ndarray:
        p = np.full((len(features), len(dataset.schema.label.classes)), np.nan)
        for own, held_out in list(KFold(5, shuffle=True, random_state=seed).split(features))[:folds]:
            head = LogisticRegression(C=strength, max_iter=50).fit(features[own], rows.label[own])
            p[held_out] = 1e-6
            p[np.ix_(held_out, head.classes_)] += head.predict_proba(features[held_out])
        return p / p.sum(1, keepdims=True)

    strength = max(
        (0.003, 0.01, 0.03), key=lambda own: np.nanmean(np.log(fitted(own, 1)[np.arange(len(features)), rows.label]))
    )
    return pd.DataFrame({"image": dataset.image_names("train").to_pylist(), "code": rows.label}), fitted(strength, 5)


def scored(found: pd.DataFrame, truth: pd.DataFrame, count: float) -> dict[str, float]:
    rows = found.assign(image=found["image"].str.extract(r"(images/[^/]+)$")[0]).merge(
        truth, on="image", suffixes=("_found", "")
    )
    is_wrong = rows["label"] != rows["true_label"]
    own = rows.assign(wrong=is_wrong).groupby("annotator")[["score", "wrong"]].agg("mean")
    own = own[rows["annotator"].value_counts().reindex(own.index) >= FEWEST_LABELS]
    result = {"wrong, estimated": count / len(rows), "wrong, truly": is_wrong.mean()}
    if is_wrong.any():
        result["AUROC"] = roc_auc_score(is_wrong, rows["score"])
        result |= {"annotators' rank correlation": own["score"].corr(own["wrong"], "spearman")} if len(own) > 50 else {}
    if "confidence" in rows and is_wrong.any():
        disputed = rows[rows["suggested"] != rows["label"]]
        result["suggestions right, estimated"] = disputed["confidence"].mean()
        result["suggestions right, truly"] = (disputed["suggested"] == disputed["true_label"]).mean()
    return result


def audits(source: Path, out: Path) -> Scores:
    from cleanlab.count import num_label_issues
    from cleanlab.rank import get_label_quality_scores

    table, scores, columns = pd.read_csv(source / "labels.csv"), defaultdict(list), ["annotator", "batch_seconds"]
    table = table[table["split"] == "train"]
    whole = packed(table, source, out / "whole", columns)
    for seed in SEEDS:
        tenth = table.sample(frac=0.1, random_state=seed)
        shuffled = table.assign(**{name: table[name].sample(frac=1, random_state=seed).to_numpy() for name in columns})
        clean = table.assign(label=table["true_label"])
        sets = {
            "all": (table, whole),
            "all, names shuffled": (table, packed(shuffled, source, out / f"shuffled{seed}", columns)),
            "a tenth": (tenth, packed(tenth, source, out / f"tenth{seed}", columns)),
            "the true labels": (clean, packed(clean, source, out / "clean", columns)),
        }
        for name, (truth, data) in sets.items():
            run, started = trained(data, seed, out), time.perf_counter()
            result = cbm_jobs.audit(run, run / "audit.csv", **ALONE)
            own = {"seconds": time.perf_counter() - started}
            if name == "all":
                right = (table["label"] == table["true_label"]).groupby(table["annotator"]).mean()
                own["intervals that hold"] = statistics.fmean(
                    a["low"] <= right[a["annotator"]] <= a["high"]
                    for a in result["annotators"]
                    if a["rows"] >= FEWEST_LABELS
                )
            scores[f"{name}: cbm audit"].append(scored(pd.read_csv(run / "audit.csv"), truth, result["wrong"]) | own)
            if "shuffled" not in name:
                started = time.perf_counter()
                rows, p = held_out_probabilities(run, data, seed)
                rows["score"], count = (
                    1 - get_label_quality_scores(rows["code"].to_numpy(int), p),
                    num_label_issues(rows["code"].to_numpy(int), p),
                )
                scores[f"{name}: cleanlab"].append(
                    scored(rows, truth, count) | {"seconds": time.perf_counter() - started}
                )
    return scores


def judges(source: Path, out: Path) -> Scores:
    """For a fine-tuned network, on a tenth of the labels: the default judge against true folds."""
    table, scores, tuned = (
        pd.read_csv(source / "labels.csv"),
        defaultdict(list),
        {"image_size": 64, "augment": "flip", "epochs": 5, "precision": "fp32"},
    )
    for seed in SEEDS:
        tenth = table[table["split"] == "train"].sample(frac=0.1, random_state=seed)
        data, run = packed(tenth, source, out / f"tenth{seed}", ["annotator", "batch_seconds"]), out / f"tuned{seed}"
        cbm_jobs.train("baseline", data, run, {**tuned, "seed": seed}, **ALONE)
        for name, folds in {"the default": None, "3 folds": 3}.items():
            started = time.perf_counter()
            result = cbm_jobs.audit(run, run / "audit.csv", folds=folds, parallel=1, **ALONE)
            own = {"seconds": time.perf_counter() - started}
            scores[name].append(scored(pd.read_csv(run / "audit.csv"), tenth, result["wrong"]) | own)
    return scores


def consensuses(source: Path, out: Path) -> Scores:
    from crowdkit import aggregation

    table, scores = pd.read_csv(source / "human-annotators.csv"), defaultdict(list)
    table = table[table["split"] == "train"].astype({"annotator": int})
    truth, columns = (
        table.groupby("image")["true_label"].first(),
        ["annotator", "prior_annotations", "reaction_ms", "confidence"],
    )

    def ours(name: str, data: Path, **options: Any) -> None:
        result = cbm_jobs.consensus(data, out / "consensus.csv", **options, **ALONE)
        found = pd.read_csv(out / "consensus.csv")
        right = found["label"] == found["image"].str.extract(r"(images/[^/]+)$")[0].map(truth)
        scores[name].append(
            {"right": right.mean()}
            | ({"right, estimated": 1 - result["wrong"] / len(found)} if result["wrong"] else {})
        )

    data = packed(table, source, out / "people", columns)
    ours("cbm: majority", data, method="majority")
    ours("cbm: Dawid–Skene, with names alone", packed(table, source, out / "named", ["annotator"]))
    ours("cbm: Dawid–Skene", data)
    for seed in SEEDS:
        ours("cbm: with the model", data, run=trained(data, seed, out))
        shuffled = table.assign(annotator=table["annotator"].sample(frac=1, random_state=seed).to_numpy())
        ours("cbm: Dawid–Skene, names shuffled", packed(shuffled, source, out / f"people-shuffled{seed}", columns))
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
    parser.add_argument("table", choices=list(jobs := {"audit": audits, "judges": judges, "consensus": consensuses}))
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    folder = "cifar10" if arguments.table == "consensus" else "cifar100n"
    print_table(jobs[arguments.table](arguments.data / folder, arguments.out))


if __name__ == "__main__":
    main()
