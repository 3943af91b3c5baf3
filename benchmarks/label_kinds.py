"""Compares findings, grades, embeddings and the audit of outside probabilities with scikit-learn and cleanlab.

Our side runs through the `cbm` command, with no settings. The peers get the same features. The data and the runs stay
in OUT, and are reused.

Run: python benchmarks/label_kinds.py findings|grades|embeddings DATA OUT
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from no_settings import SEEDS, report
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

from cbm_core import load_model
from cbm_core.machine import usable_cores
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.features import FeatureStage
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import SPLITS

STRENGTHS = np.logspace(-4, 0, 9)
# The shares of the absent findings that are labelled present, and of the present ones that are labelled absent.
MISTAKES = {"tenth-flipped": (0.1, 0.1), "hundredth-flipped": (0.01, 0.01), "fifth-missed": (0, 0.2)}
NUCLEUS_GRADES = [
    *("unsegmented-round", "unsegmented-indented", "unsegmented-band", "segmented-bilobed", "segmented-multilobed")
]


def cbm(*arguments: object) -> dict[str, Any]:
    """Run the command, and return its result."""
    command = [Path(sys.executable).with_name("cbm"), *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def pack(rows: pd.DataFrame, data: Path, *options: object) -> Path:
    if not (data / "manifest.json").exists():
        rows.to_csv(table := data.with_suffix(".csv"))
        cbm("pack", "table", table, "--image", "image", "--split", "split", "--out", data, *options)
    return data


def pack_embeddings(rows: pd.DataFrame, features: pd.DataFrame, data: Path, *options: object) -> Path:
    np.save(vectors := data.with_suffix(".npy"), features.loc[rows.index])
    return pack(rows, data, "--features", vectors, *options)


def train(data: Path, seed: int = 0) -> tuple[Path, dict[str, float]]:
    """Return the run's folder and its test metrics."""
    run = data.with_name(f"{data.name}-run-{seed}")
    return run, cbm("train", "--data", data, "--out", run, "--stages", data.parent / "stages", f"seed={seed}")["test"]


def stored_features(run: Path, data: Path) -> pd.DataFrame:
    """Return the output of the run's backbone for each packed image, by its name."""
    model, dataset, worker = load_model(run), Dataset(data), Worker(Ranks(), usable_cores())
    model.predictor.encoder.precision = model.inference_precision
    return pd.concat(
        pd.DataFrame(
            FeatureStage(
                model.predictor.encoder, model.config, dataset, split, data.parent / "stages", worker
            ).features(),
            dataset.image_names(split).to_pylist(),
        )
        for split in SPLITS
    ).rename_axis("image")


class Peer:
    """Logistic regression on standardised features. Its C is the one with the least loss on val."""

    def __init__(self, features: pd.DataFrame, labels: pd.Series, split: pd.Series) -> None:
        names = {name: split.index[split == name] for name in SPLITS}
        scaler = StandardScaler().fit(features.loc[names["train"]])
        self.x = {name: scaler.transform(features.loc[images]) for name, images in names.items()}
        self.y = {name: labels[images] for name, images in names.items()}
        fits = (LogisticRegression(C=c, max_iter=300).fit(self.x["train"], self.y["train"]) for c in STRENGTHS)
        self.model = min(
            fits, key=lambda fit: metrics.log_loss(self.y["val"], fit.predict_proba(self.x["val"]), labels=fit.classes_)
        )

    def test_probabilities(self) -> np.ndarray:
        return self.model.predict_proba(self.x["test"])

    def held_out_probabilities(self, seed: int) -> np.ndarray:
        """Return the probabilities for train, from five folds."""
        folds = KFold(5, shuffle=True, random_state=seed)
        return cross_val_predict(self.model, self.x["train"], self.y["train"], cv=folds, method="predict_proba")


def cell_findings(source: Path, out: Path) -> tuple[pd.DataFrame, pd.DataFrame, Path]:
    """Pack each value of an attribute, but its most frequent, as a finding. Return the rows, findings and data."""
    rows = pd.read_csv(source / "blood-cells/labels.csv", index_col="image")
    attributes = rows.drop(columns=["cell_type", "split"])
    present = pd.get_dummies(attributes.mask(attributes == attributes.mode().iloc[0]), prefix_sep=" ", dtype=int)
    lists = present.apply(lambda row: "|".join(row.index[row == 1]) or "none", axis=1)
    options = ("--label", "findings", "--multi-label", "--root", source / "blood-cells")
    return rows, present, pack(rows[["split"]].assign(findings=lists), out / "findings", *options)


def findings(source: Path, out: Path) -> None:
    rows, present, data = cell_findings(source, out)
    runs, scores = zip(*(train(data, seed) for seed in SEEDS), strict=True)
    features = stored_features(runs[0], data)
    present, split = present.loc[features.index], rows["split"][features.index]
    peer = np.column_stack([Peer(features, present[name], split).test_probabilities()[:, 1] for name in present])
    print(f"{present.shape[1]} findings, of which an image has {present.sum(axis=1).mean():.1f}")
    for name, metric in (("auc", metrics.roc_auc_score), ("average_precision", metrics.average_precision_score)):
        print(f"{name}, cbm train: {np.mean([score[name] for score in scores]):.5f}")
        print(f"{name}, logistic regression: {metric(present[split == 'test'], peer):.5f}")

    for name in MISTAKES:
        audit_findings(name, present, features, split, out)


def audit_findings(mistakes: str, present: pd.DataFrame, features: pd.DataFrame, split: pd.Series, out: Path) -> None:
    """Simulate one kind of MISTAKES in the findings `present`, and print how well each tool ranks them."""
    from cleanlab.multilabel_classification.rank import get_label_quality_scores_per_class

    invented, missed = MISTAKES[mistakes]
    options = ["--multi-label", *(part for name in present for part in ("--label", name))]
    results = defaultdict(list)
    for seed in SEEDS:
        is_wrong = np.random.default_rng(seed).random(present.shape) < present * missed + (1 - present) * invented
        given, is_wrong = present ^ is_wrong, is_wrong[split == "train"]
        data = pack_embeddings(given.join(split), features, out / f"{mistakes}-{seed}", *options)
        cbm("audit", train(data, seed)[0], "--out", audit := out / f"{data.name}-audit.csv")
        ours = pd.read_csv(audit).pivot_table("score", "image", "finding").reindex_like(is_wrong).to_numpy()
        p = np.column_stack([Peer(features, given[name], split).held_out_probabilities(seed)[:, 1] for name in given])
        lists = [np.flatnonzero(row).tolist() for row in given[split == "train"].to_numpy()]
        for tool, score in (("cbm audit", ours), ("cleanlab", -get_label_quality_scores_per_class(lists, p))):
            for name, value in ranking(is_wrong.to_numpy().ravel(), score.ravel()).items():
                results[f"{mistakes}, {name}, {tool}"].append(value)
    for name, values in results.items():
        report(name, values)


def ranking(is_wrong: np.ndarray, score: np.ndarray) -> dict[str, float]:
    return {
        "AUROC": metrics.roc_auc_score(is_wrong, score),
        "average precision": metrics.average_precision_score(is_wrong, score),
    }


def grades(source: Path, out: Path) -> None:
    """Grade a nucleus by its shape, from round to several lobes, with 300 training images and with all."""
    rows, _, data = cell_findings(source, out)
    features = stored_features(train(data)[0], data)
    rows = rows.loc[features.index, ["nucleus_shape", "split"]].query("nucleus_shape != 'irregular'")
    for count in (300, (rows["split"] == "train").sum()):
        results = defaultdict(list)
        for seed in SEEDS:
            drawn = rows[rows["split"] == "train"].sample(count, random_state=seed)
            some = pd.concat([drawn, rows[rows["split"] != "train"]])
            options = ("--label", "nucleus_shape", "--grades", ",".join(NUCLEUS_GRADES))
            ours = train(pack_embeddings(some, features, out / f"grades-{count}-{seed}", *options), seed)[1]
            peer = Peer(features, some["nucleus_shape"].map(NUCLEUS_GRADES.index), some["split"])
            truth, predicted = peer.y["test"], peer.test_probabilities().argmax(1)
            theirs = {
                "quadratic_kappa": metrics.cohen_kappa_score(truth, predicted, weights="quadratic"),
                "mae": metrics.mean_absolute_error(truth, predicted),
                "accuracy": metrics.accuracy_score(truth, predicted),
            }
            for name, value in theirs.items():
                results[f"{count} images, {name}, cbm train"].append(ours[name])
                results[f"{count} images, {name}, logistic regression"].append(value)
        for name, values in results.items():
            report(name, values)


def embeddings(source: Path, out: Path) -> None:
    from cleanlab.rank import get_label_quality_scores

    rows = pd.read_csv(source / "cifar100n/labels.csv", index_col="image")
    roles = ("--label", "label", "--privileged", "annotator", "--privileged", "batch_seconds")
    images = pack(rows, out / "images", "--root", source / "cifar100n", *roles)
    runs, scores = zip(*(train(images, seed) for seed in SEEDS), strict=True)
    features = stored_features(runs[0], images)
    rows = rows.loc[features.index]
    vectors = pack_embeddings(rows, features, out / "embeddings", *roles)
    report("accuracy, images", [score["accuracy"] for score in scores])
    report("accuracy, embeddings", [train(vectors, seed)[1]["accuracy"] for seed in SEEDS])

    peer, audited = Peer(features, rows["label"], rows["split"]), rows[rows["split"] == "train"]
    classes, results = pd.Index(peer.model.classes_), defaultdict(list)
    for seed in SEEDS:
        p = peer.held_out_probabilities(seed)
        pd.DataFrame(p, audited.index, classes).to_csv(probabilities := out / "probabilities.csv")
        given = classes.get_indexer(audited["label"])
        found = {
            f"cleanlab, {method}": -get_label_quality_scores(given, p, method=method)
            for method in ("self_confidence", "normalized_margin")
        }
        for tool, columns in (("cbm audit", ["label"]), ("cbm audit with annotators", ["label", "annotator"])):
            audited[columns].to_csv(labels := out / "labels.csv")
            cbm("audit", labels, "--probabilities", probabilities, "--out", audit := out / f"{tool} {seed}.csv")
            found[tool] = pd.read_csv(audit, index_col="image")["score"][audited.index]
        for tool, score in found.items():
            for name, value in ranking(audited["label"] != audited["true_label"], score).items():
                results[f"{name}, {tool}"].append(value)
    for name, values in results.items():
        report(name, values)


def main() -> None:
    parts = {part.__name__: part for part in (findings, grades, embeddings)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    parts[arguments.part](arguments.data, arguments.out)


if __name__ == "__main__":
    main()
