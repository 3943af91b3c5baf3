"""Measures the model that `cbm train` chooses without a recipe: its accuracy, and how well it knows its limits.

Run: python benchmarks/no_settings.py DATA OUT [PART ...]
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import f1_score, log_loss, roc_auc_score
from sklearn.preprocessing import StandardScaler

import cbm_jobs
from cbm_core import UserError, load_model
from cbm_core.allocator import keep_freed_memory
from cbm_core.confidence.promise import find_promise, record_of
from cbm_core.machine import usable_cores
from cbm_core.models.temperature import calibrating_factor
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.evaluation import opened_model
from cbm_distributed.worker.features import FeatureStage
from cbm_shards.format.dataset import Dataset

SEEDS = range(3)
ROLES = {
    "birds": {"label": "species", "concepts": "has_*"},
    "blood-cells": {"label": "cell_type", "concepts": "*"},
    "cifar100n": {"label": "label", "privileged": ["annotator", "batch_seconds"]},
    "labelme": {"label": "label", "privileged": "annotator"},
}
IMAGENET_BIRDS = {*range(7, 25), *range(80, 101), *range(127, 147)}  # positions in synsets.txt
PROMISED = 0.98
REDRAWS = 200


class Bench:
    """Packs the data sets and trains on them, unless that is done already."""

    def __init__(self, data: Path, out: Path) -> None:
        self.data, self.out = data, out

    def packed(self, name: str) -> Path:
        if not (self.out / name).exists():
            cbm_jobs.pack_table(self.data / name / "labels.csv", self.out / name, image="image", **ROLES[name])
        return self.out / name

    def train(self, name: str, seed: int, recipe: str | None = None, **settings: object) -> tuple[Path, dict]:
        """Return a run's folder and its metrics."""
        run = self.out / "runs" / f"{name}-{recipe or 'chosen'}-{seed}"
        stages = self.out / "stages" / name
        return run, cbm_jobs.train(
            recipe, self.packed(name), run, {"seed": seed, **settings}, stages=stages, quiet=True
        )

    def features(self, run: Path, name: str, split: str) -> torch.Tensor:
        """Return the backbone's stored output for a split."""
        worker = Worker(Ranks(), usable_cores())
        with opened_model(run, worker) as model:
            dataset, store = Dataset(self.packed(name)), self.out / "stages" / name
            stage = FeatureStage(model.predictor.encoder, model.config, dataset, split, store, worker)
            return torch.tensor(stage.features())

    def show(self, name: str, *metrics: str) -> list[Path]:
        """Print the test `metrics` of the chosen model, and return its runs."""
        runs, results = zip(*(self.train(name, seed) for seed in SEEDS), strict=True)
        for metric in metrics:
            report(f"{name}, {metric}", [result["test"][metric] for result in results])
        return list(runs)


def report(what: str, values: list[float]) -> None:
    spread = f" ± {statistics.stdev(values):.4f}" if len(values) > 1 else ""
    print(f"{what}: {statistics.mean(values):.4f}{spread}", flush=True)


def birds(bench: Bench) -> None:
    runs = bench.show("birds", "accuracy", "calibration_error")
    for run in runs:
        print(cbm_jobs.leakage(run, quiet=True)["sentence"])
    report("birds, baseline", [bench.train("birds", seed, "baseline")[1]["test"]["accuracy"] for seed in SEEDS])


def corrections(bench: Bench) -> None:
    resnet = {"backbone.name": "resnet18.a1_in1k", "backbone.frozen": True}
    runs = [bench.train("birds", seed, "sequential", **resnet)[0] for seed in SEEDS]
    curves = [cbm_jobs.intervene(run, policy="random", use="override", quiet=True)["curve"] for run in runs]
    for groups in (0, 7, 28):
        report(f"ResNet-18, {groups} groups corrected", [curve[groups]["accuracy"] for curve in curves])


def wrong_labels(bench: Bench) -> None:
    for name in ("labelme", "cifar100n"):
        runs = bench.show(name, "accuracy", "calibration_error")
        report(f"{name}, baseline", [bench.train(name, seed, "baseline")[1]["test"]["accuracy"] for seed in SEEDS])
        truth = pd.read_csv(bench.data / name / "labels.csv").groupby("image")["true_label"].first()
        areas = []
        for run in runs:
            cbm_jobs.audit(run, out=run / "audit.csv", quiet=True)
            rows = pd.read_csv(run / "audit.csv")
            areas.append(roc_auc_score(rows["label"] != rows["image"].map(truth), rows["score"]))
        report(f"{name}, the audit's AUROC", areas)


def blood_cells(bench: Bench) -> None:
    run, *_ = bench.show("blood-cells", "accuracy", "concept_macro_f1", "calibration_error")
    direct = [bench.train("blood-cells", seed, "baseline")[1]["test"]["accuracy"] for seed in SEEDS]
    report("blood-cells, baseline", direct)
    dataset = Dataset(bench.packed("blood-cells"))
    splits = ("train", "val", "test")
    scaler = StandardScaler().fit(bench.features(run, "blood-cells", "train"))
    train, val, test = (scaler.transform(bench.features(run, "blood-cells", split)) for split in splits)
    rows = [dataset.samples(split).annotations for split in splits]

    def tuned_predictions(of_train: np.ndarray, of_val: np.ndarray) -> np.ndarray:
        fits = [LogisticRegression(C=c, max_iter=500).fit(train, of_train) for c in np.logspace(-3, 0, 7)]
        return min(fits, key=lambda fit: log_loss(of_val, fit.predict_proba(val), labels=fit.classes_)).predict(test)

    report("scikit-learn, accuracy", [(tuned_predictions(rows[0].label, rows[1].label) == rows[2].label).mean()])
    columns = zip(*(of_split.concepts.T for of_split in rows), strict=True)
    scores = [f1_score(truth, tuned_predictions(*fitted), average="macro") for *fitted, truth in columns]
    report("scikit-learn, concept_macro_f1", [statistics.mean(scores)])


def regression(bench: Bench) -> None:
    """A real label on 350 training images: how many of four features a cell shows."""
    table = pd.read_csv(bench.data / "blood-cells/labels.csv").sample(frac=1, random_state=0)
    marks = {"cell_size": "big", "cell_shape": "irregular", "cytoplasm_vacuole": "yes", "granularity": "yes"}
    table["marks"] = sum(table[column] == value for column, value in marks.items())
    table = pd.concat([table[table["split"] == split][:count] for split, count in (("train", 350), ("test", 300))])
    if not (data := bench.out / "marks").exists():
        roles = {"image": "image", "label": "marks", "regression": True}
        cbm_jobs.pack_table(table, data, root=bench.data / "blood-cells", **roles)
    run, metrics = bench.train("marks", 0)
    train, test = (Dataset(data).samples(split).annotations.label for split in ("train", "test"))
    scaler = StandardScaler().fit(features := bench.features(run, "marks", "train"))
    ridge = RidgeCV(np.logspace(-1, 5, 25)).fit(scaler.transform(features), train)
    predicted = ridge.predict(scaler.transform(bench.features(run, "marks", "test")))
    report("regression, RMSE", [metrics["test"]["rmse"]])
    report("regression, ridge", [float(np.sqrt(np.mean((predicted - test) ** 2)))])
    report("regression, the mean", [float(np.sqrt(np.mean((train.mean() - test) ** 2)))])


def fine_tuning(bench: Bench) -> None:
    """Four epochs on 1,000 blood cells at 112 px."""
    table = pd.read_csv(bench.data / "blood-cells/labels.csv").sample(frac=1, random_state=0)
    sizes = {"train": 1000, "val": 300, "test": 1000}
    table = pd.concat([table[table["split"] == split][:count] for split, count in sizes.items()])
    if not (data := bench.out / "few-cells").exists():
        cbm_jobs.pack_table(table, data, image="image", root=bench.data / "blood-cells", **ROLES["blood-cells"])
    for epochs in (0, 4):
        settings = {"image_size": 112, "fine_tune_epochs": epochs}
        metrics = cbm_jobs.train(
            None, data, bench.out / f"runs/few-cells-{epochs}", settings, stages=bench.out / "stages"
        )
        for metric in ("accuracy", "concept_macro_f1"):
            report(f"fine-tuned for {epochs} epochs, {metric}", [metrics["test"][metric]])


def unfamiliar(bench: Bench) -> None:
    synsets = (bench.data / "imagenet/synsets.txt").read_text().split()
    table = pd.read_csv(bench.data / "imagenet/labels.csv")
    others = [
        bench.data / "imagenet" / name
        for name in table["image"][~table["synset"].map(synsets.index).isin(IMAGENET_BIRDS)]
    ]
    for name in ROLES:
        run, _ = bench.train(name, 0)
        flagged = load_model(run).familiarity(bench.features(run, name, "test")) > 0
        report(f"{name}, test images that are unfamiliar", [flagged.float().mean().item()])
        found = cbm_jobs.predict(run, others, quiet=True)
        report(f"{name}, {len(others)} of ImageNet's non-birds", [statistics.mean(row["unfamiliar"] for row in found)])


def new_species(bench: Bench) -> None:
    table = pd.read_csv(bench.data / "birds/labels.csv")
    is_new = table["species"].isin(sorted(table["species"].unique())[4::5])
    is_test = table["split"] == "test"
    if not (data := bench.out / "fewer-birds").exists():
        cbm_jobs.pack_table(table[~is_new & ~is_test], data, image="image", root=bench.data / "birds", **ROLES["birds"])
    run, _ = bench.train("fewer-birds", 0)
    found = cbm_jobs.predict(run, [bench.data / "birds" / name for name in table["image"][is_test]], quiet=True)
    report("new species, AUROC", [roc_auc_score(is_new[is_test], [row["unfamiliarity"] for row in found])])
    doubt = [-max(row["probabilities"].values()) for row in found]
    report("new species, AUROC of the largest probability", [roc_auc_score(is_new[is_test], doubt)])
    flagged = np.array([row["unfamiliar"] for row in found])
    report("new species that are flagged", [flagged[is_new[is_test]].mean()])


@torch.no_grad()
def promise(bench: Bench) -> None:
    """Draw val and test again from their union. The new val sets the temperature and the threshold."""
    dataset = Dataset(bench.packed("birds"))
    label = torch.cat([torch.from_numpy(dataset.samples(split).annotations.label).long() for split in ("val", "test")])
    held, answered, refused = [], [], []
    for seed in SEEDS:
        run, _ = bench.train("birds", seed)
        model = load_model(run)
        features = torch.cat([bench.features(run, "birds", split) for split in ("val", "test")])
        logits, is_familiar = model.predictor(features).label, model.familiarity(features) <= 0
        outcomes = []
        for draw in range(REDRAWS):
            order = torch.randperm(len(label), generator=torch.Generator().manual_seed(REDRAWS * seed + draw))
            val, test = order[: dataset.split("val").images], order[dataset.split("val").images :]
            record = record_of(calibrating_factor(logits[val], label[val]) * logits[:, None], label)
            record.probability[~is_familiar] = 0
            try:
                threshold = find_promise(record._make(part[val] for part in record), PROMISED).threshold
            except UserError:
                continue
            answers = record.probability[test] >= threshold
            outcomes.append((record.is_right[test][answers].double().mean().item(), answers.double().mean().item()))
        refused.append(1 - len(outcomes) / REDRAWS)
        held.append(statistics.mean(accuracy >= PROMISED for accuracy, _ in outcomes))
        answered.append(sum(share for _, share in outcomes) / REDRAWS)
    report("promises that are refused", refused)
    report("promises that hold, of those that are given", held)
    report("share answered, with 0 for a refusal", answered)


PARTS = {
    part.__name__: part
    for part in (
        birds,
        corrections,
        wrong_labels,
        blood_cells,
        regression,
        fine_tuning,
        unfamiliar,
        new_species,
        promise,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real data")
    parser.add_argument("out", type=Path, help="a folder for the data sets and runs")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}. By default all")
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.parts or PARTS:
        PARTS[name](Bench(arguments.data, arguments.out))


if __name__ == "__main__":
    main()
