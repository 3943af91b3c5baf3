"""Measures how good a concept model is with few concepts for each class, few labelled images, or only phrases.

DATA has every concept of every image, and each experiment hides some. The backbone is a frozen ResNet-18.

Run: python benchmarks/few_concepts.py rules|few|phrases DATA OUT
"""

import argparse
import copy
import itertools
import json
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import cbm_jobs
from cbm_core import load_model
from cbm_core.evaluation.concept_metrics import auc
from cbm_core.events import ignore_event
from cbm_core.machine import usable_cores
from cbm_core.models.solving import Examples
from cbm_core.models.sparse_rules import solve_rules
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.training import train_run
from cbm_jobs.analyses.worker import encode_split
from cbm_jobs.runs.recipe_files import load_config
from cbm_shards.format.dataset import Dataset
from cbm_shards.packing.layers import layer_manifest, split_for_layer
from cbm_shards.packing.shard_writer import write_parquet

FROZEN = {
    "backbone.name": "resnet18.a1_in1k",
    "backbone.frozen": True,
    "head_fit": "steps",
    "augment": "none",
    "precision": "fp32",
}
PER_CLASS = 5  # concepts in a sparse rule
LABELLED_SHARE = 0.05  # of the images that keep their concepts
MORE_IMAGES = 120  # that get concepts in a second round
KINDS = "rusty expensive broken antique digital folding empty plastic".split()  # noqa: SIM905
THINGS = "kettle tractor invoice sofa piano ladder keyboard wallet elevator toaster passport stapler bridge helmet"
UNRELATED = [f"{kind} {thing}" for thing, kind in itertools.product(THINGS.split(), KINDS)]


class ConceptExperiments:
    """The three experiments. Each adds one value for a seed to the lists in `figures`."""

    def __init__(self, data: Path, out: Path, stages: Path) -> None:
        self.data = Dataset(data)
        self.out = out.resolve()
        self.stages = stages.resolve()
        self.worker = Worker(Ranks(), usable_cores(), ignore_event)
        self.figures = defaultdict(list)

    def train(self, recipe: str, data: Path, seed: int, **method: object) -> tuple[Path, dict[str, float]]:
        """Train a recipe with these keys of its method, and return the run's folder and its test metrics."""
        run = self.out / "-".join(map(str, (data.name, recipe, *method.values(), seed)))
        config = load_config(recipe, FROZEN | {"seed": seed, "method": method})
        return run, train_run(config, data, run, self.stages, self.worker)["test"]

    def hide_concepts(self, name: str, known: dict[str, np.ndarray], val_is_test: bool = False) -> Path:
        """Write a layer in which only the `known` images of each named split have concepts, and return its folder."""
        out = self.out / name
        splits = {}
        for split in self.data.manifest.splits:
            source = "test" if val_is_test and split == "val" else split
            rows = self.data.rows(source)
            if source in known:
                is_hidden = ~np.isin(rows["sample"], known[source])
                for n, column in enumerate(rows.column_names):
                    if column.startswith("concept/"):
                        rows = rows.set_column(n, column, pa.compute.if_else(is_hidden, None, rows[column]))
            written = write_parquet(out, f"annotations/{split}.parquet", rows)
            splits[split] = split_for_layer(out, self.data, self.data.split(source)).model_copy(
                update={"annotations": written}
            )
        layer_manifest(out, self.data, splits=splits).write(out)
        return out

    def draw_images(self, seed: int, share: float = LABELLED_SHARE) -> dict[str, np.ndarray]:
        """Return the positions of a random `share` of the train and of the val images."""
        sizes = {split: self.data.split(split).images for split in ("train", "val")}
        return {split: np.random.default_rng(seed).permutation(n)[: round(share * n)] for split, n in sizes.items()}

    def measure_rules(self, seed: int) -> None:
        """Compare dense rules, sparse rules, and sparse rules over random directions in place of concepts."""
        for recipe, count in itertools.product(("independent", "post-hoc", "sequential"), (None, PER_CLASS)):
            run, test = self.train(recipe, self.data.folder, seed, concepts_per_class=count)
            self.figures[f"{recipe}, {count or 'all'} a class: accuracy"].append(test["accuracy"])
        model = load_model(run)
        rows = [encode_split(model, self.data, split, self.stages, self.worker) for split in ("train", "val", "test")]
        layer = model.predictor.concept_head
        head = copy.deepcopy(model.predictor.head)
        directions = torch.randn(layer.in_features, layer.out_features, generator=torch.manual_seed(seed))
        train, val, held_out = (Examples(encoded.features @ directions, encoded.label) for encoded in rows)
        solve_rules(head, model.predictor.layout, train, val, PER_CLASS)
        accuracy = (head(held_out.inputs).argmax(1) == held_out.target).float().mean().item()
        self.figures[f"as many random concepts, {PER_CLASS} a class: accuracy"].append(accuracy)

    def measure_few_labels(self, seed: int) -> None:
        """Train with concepts for few images, and then for more: those that `label-next` lists, or random ones."""
        known = self.draw_images(seed)
        run, test = self.train("sequential", few := self.hide_concepts(f"few-{seed}", known), seed)
        self.figures[f"{LABELLED_SHARE:.0%} of the images: accuracy"].append(test["accuracy"])
        self.figures[f"{LABELLED_SHARE:.0%} of the images: concept AUC"].append(test["concept_auc"])

        points = []  # the same training, watched on the test split
        config = load_config("concepts", FROZEN | {"seed": seed})
        watched = self.hide_concepts(f"watched-{seed}", known, val_is_test=True)
        worker = Worker(Ranks(), 1, points.append)
        train_run(config, watched, watched / "run", self.stages, worker)
        best = max(getattr(point, "values", {}).get("val_curve/concept_auc", 0) for point in points)
        self.figures["its best epoch on test: concept AUC"].append(best)

        (listed := few / "next.csv").unlink(missing_ok=True)
        if not (run / "stages").exists():
            (run / "stages").symlink_to(self.stages)
        names = [row["image"] for row in cbm_jobs.label_next(run, listed, images=MORE_IMAGES, data=few, quiet=True)]
        chosen = np.flatnonzero(np.isin(self.data.image_names("train").to_pylist(), names))
        at_random = self.draw_images(seed, 1)["train"][: len(known["train"]) + MORE_IMAGES]
        for how, train in {"listed": np.concatenate([known["train"], chosen]), "random": at_random}.items():
            test = self.train("sequential", self.hide_concepts(f"{how}-{seed}", known | {"train": train}), seed)[1]
            self.figures[f"and {MORE_IMAGES} {how} images: concept AUC"].append(test["concept_auc"])

    def measure_phrases(self, seed: int) -> None:
        """Compare concepts that are labelled from phrases with the true concepts, and with unrelated phrases."""
        names = [concept.name for concept in self.data.schema.concepts]
        phrase_of_concept = {name: name.replace("::", " ").replace("_", " ") for name in names}
        no_concepts = self.out / "bare"
        splits = {
            name: split_for_layer(no_concepts, self.data, split) for name, split in self.data.manifest.splits.items()
        }
        for name in splits:
            rows = self.data.rows(name, ["sample", "source_row", "label"])
            written = write_parquet(no_concepts, f"annotations/{name}.parquet", rows)
            splits[name] = splits[name].model_copy(update={"annotations": written})
        without = self.data.schema.model_copy(update={"concepts": ()})
        layer_manifest(no_concepts, self.data, splits=splits, columns=without).write(no_concepts)
        answered = self.hide_concepts(f"answered-{seed}", self.draw_images(seed) | {"test": np.arange(0)})

        def label_from_phrases(data: Path, name: str, phrases: object) -> tuple[Path, dict]:
            options = {"stages": self.stages, "precision": "fp32", "quiet": True}
            options["keep"] = "*"  # or the control's phrases would all be dropped as absent
            return self.out / name, cbm_jobs.label_concepts(data, self.out / name, phrases, **options)

        self.figures["baseline: accuracy"].append(self.train("baseline", no_concepts, seed)[1]["accuracy"])
        layers = {
            "true concepts": (self.data.folder, {"kept": len(names)}),
            "phrases": label_from_phrases(no_concepts, "phrases", phrase_of_concept),
            "calibrated phrases": label_from_phrases(answered, f"calibrated-{seed}", phrase_of_concept),
            "unrelated phrases": label_from_phrases(no_concepts, "unrelated", UNRELATED[: len(names)]),
        }
        truth = self.data.samples("test").annotations.concepts
        for name, (data, result) in layers.items():
            self.figures[f"{name}: kept"].append(result["kept"])
            for count in (None, PER_CLASS):
                run, test = self.train("sequential", data, seed, concepts_per_class=count)
                self.figures[f"{name}, {count or 'all'} a class: accuracy"].append(test["accuracy"])
            model = load_model(run)
            dataset = Dataset(data)
            model_concepts = [concept.name for concept in model.schema.concepts]
            scored_concepts = [
                row["concept"] for row in result.get("phrases", ())
            ] or names  # unrelated ones go by position
            pairs = [
                (model_concepts.index(concept), n)
                for n, concept in enumerate(scored_concepts)
                if concept in model_concepts
            ]
            if name == "calibrated phrases":
                pairs = [(n, n) for n, row in enumerate(result["phrases"]) if not row["dropped"]]
            features = encode_split(model, dataset, "test", self.stages, self.worker).features
            logits = model.predictor.concept_head(features).detach().numpy()
            labels = dataset.samples("test").annotations
            aucs = [_auc(logits[:, unit], truth[:, n]) for unit, n in pairs if truth[:, n].std()]
            self.figures[f"{name}: the trained model's AUC against the true concepts"].append(statistics.fmean(aucs))
            agreement = statistics.fmean((labels.concepts[:, unit] == truth[:, n]).mean() for unit, n in pairs)
            self.figures[f"{name}: labels that agree with the true ones"].append(agreement)
        for name, texts in {
            "phrases": phrase_of_concept,
            "unrelated phrases": dict(zip(names, UNRELATED, strict=False)),
        }.items():
            scored = label_from_phrases(self.data.folder, f"scored {name}", texts)[1]
            self.figures[f"{name}: the scores' AUC against the true concepts, outside test"].append(scored["auc"])


def _auc(scores: np.ndarray, truth: np.ndarray) -> float:
    return auc(scores[truth == 1], np.sort(scores[truth == 0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["rules", "few", "phrases"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--stages", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    experiments = ConceptExperiments(arguments.data, arguments.out, arguments.stages or arguments.out / "stages")
    measures = {
        "rules": experiments.measure_rules,
        "few": experiments.measure_few_labels,
        "phrases": experiments.measure_phrases,
    }
    for seed in range(arguments.seeds):
        measures[arguments.experiment](seed)
    for name, values in experiments.figures.items():
        print(f"{name}: {statistics.fmean(values):.3f} {json.dumps([round(value, 3) for value in values])}")


if __name__ == "__main__":
    main()
