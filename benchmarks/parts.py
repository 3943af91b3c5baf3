"""Measures models that find parts from clicks on ten random training images, on the birds' test split.

The other clicks of `parts.csv` only score the model. Each seed draws other images to click. `plain` is the model that
`cbm train` chooses without parts, and `black box` is `baseline` on the same backbone.

`backgrounds` takes a folder with `labels.csv` and `parts.csv`, in which a column `place` says `usual` or `swapped`.
docs/results/parts.md says how it is made. The data and the runs stay in OUT, and are reused.

Run: python benchmarks/parts.py birds DATA/birds OUT [--seeds 0 1 2]
     python benchmarks/parts.py backgrounds FOLDER OUT
     python benchmarks/parts.py hidden_crowns|added_classes|speed DATA/birds OUT
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from timing import seconds_taken

import cbm_jobs
from cbm_core import load_model
from cbm_core.allocator import keep_freed_memory
from cbm_core.evaluation.recitation import describe_sights
from cbm_core.models.method import HeadFitting
from cbm_core.parts.names import part_in_name
from cbm_core.parts.readers import fit_concept_layer
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.features import FeatureStage
from cbm_distributed.worker.stage_data import StageData, encode_with_folds
from cbm_jobs.analyses.sights import judge_run_concepts
from cbm_jobs.revisions.changes import Changes
from cbm_jobs.revisions.refitting import Revision
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import SPLITS

CLICKED_IMAGES = 10
NEAR = 0.1  # of the image's side
TRIALS = 200
PATCH = 56  # the side of a transplanted square, in pixels: a quarter of the image's


class Bench:
    """Packs the data of `folder`, and trains on it, in `out`."""

    def __init__(self, folder: Path, out: Path) -> None:
        self.folder, self.out = folder, out
        self.labels = pd.read_csv(folder / "labels.csv").set_index("image").copy()
        self.clicks = pd.read_csv(folder / "parts.csv")
        self.worker = Worker(Ranks(), torch.get_num_threads())

    def run(self, seed: int | None, recipe: str | None = None) -> tuple[Path, Dataset]:
        """Train with the clicks of `seed`, or with none. Return the run and its data."""
        data = self.out / ("data" if seed is None else f"data-{seed}")
        if not (data / "manifest.json").exists():
            train = self.labels.index[self.labels["split"] == "train"]
            clicked = np.random.default_rng(seed).choice(train, CLICKED_IMAGES, replace=False)
            parts = None if seed is None else self.clicks[self.clicks["image"].isin(clicked)]
            metadata = ["place"] if "place" in self.labels else []
            columns = {"image": "image", "label": "species", "concepts": "has_*", "metadata": metadata}
            cbm_jobs.pack_table(self.folder / "labels.csv", data, **columns, parts=parts, quiet=True)
        run = self.out / (f"parts-{seed}" if seed is not None else recipe or "plain")
        cbm_jobs.train(recipe, data, run, {"seed": seed or 0}, stages=self.out / "stages")
        return run, Dataset(data)

    def test_outputs(self, run: Path, dataset: Dataset) -> tuple[pd.DataFrame, torch.Tensor]:
        """Return the test images' rows of `labels.csv` with `is_right`, and their stored backbone output."""
        model = load_model(run)
        encoder = model.predictor.encoder
        encoder.precision = model.inference_precision
        stage = FeatureStage(encoder, model.config, dataset, "test", self.out / "stages", self.worker)
        features = torch.tensor(stage.features())
        rows = self.labels.loc[dataset.image_names("test").to_pylist()]
        predicted = np.array(model.schema.label.classes)[model.predictor(features).label.argmax(1)]
        return rows.assign(is_right=predicted == rows["species"]), features

    def spots(self, run: Path, images: pd.Index, features: torch.Tensor) -> dict[str, float]:
        """Score the spots against the clicks. A visible part that is called hidden counts as missed."""
        model = load_model(run)
        spots = model.predictor.encoder.spots(features).flatten(0, 1).numpy()
        index = pd.MultiIndex.from_product([images, model.schema.parts], names=["image", "part"])
        found = pd.DataFrame(spots, index, ["found_x", "found_y", "p"])
        pairs = self.clicks.join(found, ["image", "part"], how="inner")
        side = Image.open(self.folder / images[0]).width
        distance = np.hypot(pairs["x"] / side - pairs["found_x"], pairs["y"] / side - pairs["found_y"])
        found["distance"] = distance.groupby([pairs["image"], pairs["part"]]).min()
        is_visible = found["distance"].notna()
        by_part = is_visible.groupby("part").apply(lambda flags: roc_auc_score(flags, found["p"][flags.index]))
        return {
            "spot shown, and near": ((found["distance"] <= NEAR) & (found["p"] > 0.5))[is_visible].mean(),
            "spot near, where shown": (found["distance"] <= NEAR)[is_visible & (found["p"] > 0.5)].mean(),
            "hidden AUROC": roc_auc_score(is_visible, found["p"]),
            "hidden AUROC, mean of parts": by_part.mean(),
            "visible, called hidden": (found["p"] <= 0.5)[is_visible].mean(),
            "hidden, called hidden": (found["p"] <= 0.5)[~is_visible].mean(),
        }

    def concepts(self, run: Path, dataset: Dataset) -> dict[str, float]:
        """Return the mean AUCs of the concepts that have a part in their name, and print the verdicts."""
        arguments = run, dataset.folder, dataset.schema, self.out / "stages", "test", self.worker
        sights = judge_run_concepts(*arguments)
        print(run.name, describe_sights(sights), flush=True)
        parts = list(self.clicks["part"].unique())
        table = pd.DataFrame([sight for sight in sights if part_in_name(sight["concept"], parts)])
        return table[["auc", "unseen_auc", "lost_when_covered"]].astype(float).mean().to_dict()

    def transplants(self, run: Path, seed: int) -> dict[str, float]:
        """Paste a square around a part of another test bird, whose species has a colour there that this one lacks."""
        test = self.labels[self.labels["split"] == "test"]
        first_click = self.clicks.drop_duplicates(["image", "part"]).set_index(["image", "part"])
        parts = list(self.clicks["part"].unique())
        colours = [name for name in test if "color" in name and part_in_name(name, parts)]
        random = np.random.default_rng(seed)
        concepts, before, after = [], [], []
        while len(concepts) < TRIALS:
            concept = random.choice(colours)
            host, donor = ((name, part_in_name(concept, parts)) for name in random.choice(test.index, 2))
            is_clicked = host in first_click.index and donor in first_click.index
            if is_clicked and not test.loc[host[0], concept] and test.loc[donor[0], concept]:
                image, other = (Image.open(self.folder / name).convert("RGB") for name, _ in (host, donor))
                left, top = first_click.loc[donor] - PATCH // 2
                padded = np.pad(np.asarray(other), ((PATCH, PATCH), (PATCH, PATCH), (0, 0)), "edge")
                square = padded[top + PATCH : top + 2 * PATCH, left + PATCH : left + 2 * PATCH]
                concepts.append(concept)
                before.append(image.copy())
                image.paste(Image.fromarray(square), tuple(first_click.loc[host] - PATCH // 2))
                after.append(image)
        model = load_model(run)

        def share_reported(images: list[Image.Image]) -> float:
            table = model(images).concepts
            return float(np.mean([table[concept][row] > 0.5 for row, concept in enumerate(concepts)]))

        return {"colour reported before": share_reported(before), "transplanted colour reported": share_reported(after)}


def birds(bench: Bench, seeds: list[int]) -> dict[str, dict[str, float]]:
    results = {"black box": {"accuracy": bench.test_outputs(*bench.run(None, "baseline"))[0]["is_right"].mean()}}
    for seed in [None, *seeds]:
        run, dataset = bench.run(seed)
        rows, features = bench.test_outputs(run, dataset)
        figures = {"accuracy": rows["is_right"].mean(), **bench.concepts(run, dataset)}
        figures |= bench.transplants(run, seed or 0)
        results[run.name] = figures if seed is None else figures | bench.spots(run, rows.index, features)
        print(run.name, results[run.name], flush=True)
    return results


def backgrounds(bench: Bench, seeds: list[int]) -> dict[str, dict[str, float]]:
    runs = [bench.run(seed) for seed in [*seeds, None]]
    return {run.name: bench.test_outputs(run, data)[0].groupby("place")["is_right"].mean() for run, data in runs}


def hidden_crowns(bench: Bench, seeds: list[int]) -> dict[str, dict[str, float]]:
    """Paint the top half of black-crowned birds grey, where the crown lies in its upper quarter."""
    concept = "has_crown_color::black"
    crowns = bench.clicks[bench.clicks["part"] == "crown"].groupby("image")["y"].max()
    rows = bench.labels.join(crowns).query("split == 'test' and y < @PATCH")
    whole = [Image.open(bench.folder / name).convert("RGB") for name in rows.index[rows[concept] == 1][::4]]
    halves = [image.copy() for image in whole]
    for image in halves:
        image.paste((128, 128, 128), (0, 0, image.width, image.height // 2))
    results = {}
    for seed in [None, *seeds]:
        run, _ = bench.run(seed)
        before, after = map(load_model(run), (whole, halves))
        results[run.name] = {
            "images": len(whole),
            "yes, when shown": (before.concepts[concept] > 0.5).mean(),
            "yes, when hidden": (after.concepts[concept] > 0.5).mean(),
        }
        if seed is not None:
            results[run.name]["called not visible"] = np.mean(
                [not one["parts"]["crown"]["visible"] for one in after.results]
            )
    return results


def added_classes(bench: Bench, seeds: list[int]) -> dict[str, dict[str, float]]:
    """Train without ten species, add them as `cbm revise` does, and score the test images of both kinds."""
    results = {}
    for seed in seeds:
        run, dataset = bench.run(None)
        model = load_model(run)
        predictor = model.predictor
        predictor.encoder.precision = model.inference_precision
        data = StageData(predictor.encoder, model.config, dataset, bench.out / "stages", bench.worker)
        order = torch.randperm(100, generator=torch.Generator().manual_seed(1 + seed))  # 0 chose the settings
        splits = [
            encode_with_folds(data.encoder, data.samples(name, True), model.config, bench.worker) for name in SPLITS
        ]
        train, val, test = (rows._replace(label=order[rows.label]) for rows in splits)
        of_added = [(train.label == label).nonzero()[:, 0] for label in range(90, 100)]
        known = train.take(train.label < 90)
        fit_concept_layer(predictor.concept_head, predictor.layout, known)
        predictor.calibrate(predictor.concepts(known.features).logits.detach(), known.concepts)
        for count in (0, 1, 5):
            images = train.take(torch.cat([rows[:count] for rows in of_added]))
            table = torch.stack([train.concepts[rows[0]] for rows in of_added])
            changes = Changes(
                torch.zeros(100, table.shape[1], dtype=torch.bool), table, images.features, images.label - 90
            )
            revision = Revision(predictor, model.schema, changes, None, on_true_concepts=False)
            with torch.no_grad():
                revision.solve_heads(known, HeadFitting(is_calibrated_later=True))
            revision.favour_added_classes(val.take(val.label < 90))
            is_right = (predictor.from_features(test.features).label.argmax(1) == test.label).float()
            for kind, rows in {"added": test.label >= 90, "known": test.label < 90}.items():
                results.setdefault(f"seed-{seed}", {})[f"{count} images: {kind} species"] = is_right[rows].mean().item()
    return results


def speed(bench: Bench, seeds: list[int]) -> dict[str, dict[str, float]]:
    """Time the calls of a loaded model with and without parts, in turn, on files."""
    models = [load_model(bench.run(seed)[0]) for seed in (None, seeds[0])]
    files = [bench.folder / name for name in bench.labels.index[:32]]
    ratios = {}
    for name, calls in {"one image": [[file] for file in files[:8]], "32 images": [files]}.items():
        timed = [partial(lambda model, calls: [model(call) for call in calls], model, calls) for model in models]
        seconds = np.array([[seconds_taken(work) for work in timed] for _ in range(6)])[1:]
        ratio = seconds[:, 1] / seconds[:, 0]
        ratios[name] = {"median": np.median(ratio), "least": ratio.min(), "most": ratio.max()}
    return ratios


def main() -> None:
    measures: dict[str, Callable[..., dict[str, dict[str, float]]]] = {
        f.__name__: f for f in (birds, backgrounds, hidden_crowns, added_classes, speed)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    os.environ["CBM_MLFLOW_SHARE"] = "nothing"
    keep_freed_memory()
    table = pd.DataFrame(measures[arguments.measure](Bench(arguments.folder, arguments.out), arguments.seeds))
    if len(of_seeds := table.filter(regex="-[0-9]+$").columns):
        table["mean of seeds"] = table[of_seeds].mean(axis=1)
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
