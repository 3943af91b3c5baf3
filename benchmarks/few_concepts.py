"""What a concept model is worth with few concepts a class, few labelled images, or only phrases.

DATA has every concept of every image, and each experiment hides some. The backbone is a frozen ResNet-18.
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
from cbm_core.events import ignore
from cbm_core.machine import usable_cores
from cbm_core.models.solving import Examples
from cbm_core.models.sparse_rules import solve_rules
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.training import train_run
from cbm_jobs.analyses.worker import encoded_rows
from cbm_jobs.runs.recipe_files import load_config
from cbm_shards.format.dataset import Dataset
from cbm_shards.packing.layers import layer_manifest, seen_from
from cbm_shards.packing.shard_writer import write_parquet

FROZEN = {"backbone.frozen": True, "augment": "none", "precision": "fp32"}
PER_CLASS, SHARE, MORE_IMAGES = 5, 0.05, 120
KINDS = "rusty expensive broken antique digital folding empty plastic".split()  # noqa: SIM905
THINGS = "kettle tractor invoice sofa piano ladder keyboard wallet elevator toaster passport stapler bridge helmet"
UNRELATED = [f"{kind} {thing}" for thing, kind in itertools.product(THINGS.split(), KINDS)]


class Bench:
    def __init__(self, data: Path, out: Path, stages: Path) -> None:
        self.data, self.out, self.stages = Dataset(data), out.resolve(), stages.resolve()
        self.worker, self.figures = Worker(Ranks(), usable_cores(), ignore), defaultdict(list)

    def train(self, recipe: str, data: Path, seed: int, **method: object) -> tuple[Path, dict[str, float]]:
        run = self.out / "-".join(map(str, (data.name, recipe, *method.values(), seed)))
        config = load_config(recipe, FROZEN | {"seed": seed, "method": method})
        return run, train_run(config, data, run, self.stages, self.worker)["test"]

    def hiding(self, name: str, known: dict[str, np.ndarray], val_is_test: bool = False) -> Path:
        """A layer in which only these images of each named split have concepts."""
        out, splits = self.out / name, {}
        for split in self.data.manifest.splits:
            source = "test" if val_is_test and split == "val" else split
            rows = self.data.rows(source)
            is_hidden = ~np.isin(rows["sample"], known[source]) if source in known else None
            for n, column in enumerate(rows.column_names if source in known else ()):
                if column.startswith("concept/"):
                    rows = rows.set_column(n, column, pa.compute.if_else(is_hidden, None, rows[column]))
            written = write_parquet(out, f"annotations/{split}.parquet", rows)
            splits[split] = seen_from(out, self.data, self.data.split(source)).model_copy(
                update={"annotations": written}
            )
        layer_manifest(out, self.data, splits=splits).write(out)
        return out

    def drawn(self, seed: int, share: float = SHARE) -> dict[str, np.ndarray]:
        sizes = {split: self.data.split(split).images for split in ("train", "val")}
        return {split: np.random.default_rng(seed).permutation(n)[: round(share * n)] for split, n in sizes.items()}

    def rules(self, seed: int) -> None:
        for recipe, count in itertools.product(("independent", "post-hoc", "sequential"), (None, PER_CLASS)):
            run, test = self.train(recipe, self.data.folder, seed, concepts_per_class=count)
            self.figures[f"{recipe}, {count or 'all'} a class: accuracy"].append(test["accuracy"])
        model = load_model(run)
        rows = [encoded_rows(model, self.data, split, self.stages, self.worker) for split in ("train", "val", "test")]
        layer, head = model.predictor.concept_head, copy.deepcopy(model.predictor.head)
        directions = torch.randn(layer.in_features, layer.out_features, generator=torch.manual_seed(seed))
        train, val, test = (Examples(own.features @ directions, own.label) for own in rows)
        solve_rules(head, model.predictor.layout, train, val, PER_CLASS)
        accuracy = (head(test.inputs).argmax(1) == test.target).float().mean().item()
        self.figures[f"as many random concepts, {PER_CLASS} a class: accuracy"].append(accuracy)

    def few(self, seed: int) -> None:
        known = self.drawn(seed)
        run, test = self.train("sequential", few := self.hiding(f"few-{seed}", known), seed)
        self.figures[f"{SHARE:.0%} of the images: accuracy"].append(test["accuracy"])
        self.figures[f"{SHARE:.0%} of the images: concept AUC"].append(test["concept_auc"])

        points = []  # the same training, watched on the test split
        config = load_config("concepts", FROZEN | {"seed": seed})
        watched, worker = self.hiding(f"watched-{seed}", known, val_is_test=True), Worker(Ranks(), 1, points.append)
        train_run(config, watched, watched / "run", self.stages, worker)
        best = max(getattr(point, "values", {}).get("val_curve/concept_auc", 0) for point in points)
        self.figures["its best epoch on test: concept AUC"].append(best)

        (listed := few / "next.csv").unlink(missing_ok=True)
        (run / "stages").exists() or (run / "stages").symlink_to(self.stages)
        names = [row["image"] for row in cbm_jobs.label_next(run, listed, images=MORE_IMAGES, data=few, quiet=True)]
        chosen = np.flatnonzero(np.isin(self.data.image_names("train").to_pylist(), names))
        at_random = self.drawn(seed, 1)["train"][: len(known["train"]) + MORE_IMAGES]
        for how, train in {"listed": np.concatenate([known["train"], chosen]), "random": at_random}.items():
            test = self.train("sequential", self.hiding(f"{how}-{seed}", known | {"train": train}), seed)[1]
            self.figures[f"and {MORE_IMAGES} {how} images: concept AUC"].append(test["concept_auc"])

    def phrases(self, seed: int) -> None:
        names = [concept.name for concept in self.data.schema.concepts]
        spoken = {name: name.replace("::", " ").replace("_", " ") for name in names}
        bare = self.out / "bare"
        splits = {name: seen_from(bare, self.data, own) for name, own in self.data.manifest.splits.items()}
        for name in splits:
            rows = self.data.rows(name, ["sample", "source_row", "label"])
            written = write_parquet(bare, f"annotations/{name}.parquet", rows)
            splits[name] = splits[name].model_copy(update={"annotations": written})
        without = self.data.schema.model_copy(update={"concepts": ()})
        layer_manifest(bare, self.data, splits=splits, columns=without).write(bare)
        answered = self.hiding(f"answered-{seed}", self.drawn(seed) | {"test": np.arange(0)})

        def labelled(data: Path, name: str, phrases: object) -> tuple[Path, dict]:
            options = {"stages": self.stages, "precision": "fp32", "quiet": True}
            options["keep"] = "*"  # or the control's phrases would all be dropped as absent
            return self.out / name, cbm_jobs.label_concepts(data, self.out / name, phrases, **options)

        self.figures["baseline: accuracy"].append(self.train("baseline", bare, seed)[1]["accuracy"])
        layers = {
            "true concepts": (self.data.folder, {"kept": len(names)}),
            "phrases": labelled(bare, "phrases", spoken),
            "calibrated phrases": labelled(answered, f"calibrated-{seed}", spoken),
            "unrelated phrases": labelled(bare, "unrelated", UNRELATED[: len(names)]),
        }
        truth = self.data.samples("test").annotations.concepts
        for name, (data, result) in layers.items():
            self.figures[f"{name}: kept"].append(result["kept"])
            for count in (None, PER_CLASS):
                run, test = self.train("sequential", data, seed, concepts_per_class=count)
                self.figures[f"{name}, {count or 'all'} a class: accuracy"].append(test["accuracy"])
            model, dataset = load_model(run), Dataset(data)
            own = [concept.name for concept in model.schema.concepts]
            is_kept = [row["concept"] for row in result.get("phrases", ())] or names  # unrelated ones go by position
            pairs = [(own.index(concept), n) for n, concept in enumerate(is_kept) if concept in own]
            if name == "calibrated phrases":
                pairs = [(n, n) for n, row in enumerate(result["phrases"]) if not row["dropped"]]
            features = encoded_rows(model, dataset, "test", self.stages, self.worker).features
            logits, labels = (
                model.predictor.concept_head(features).detach().numpy(),
                dataset.samples("test").annotations,
            )
            aucs = [_auc(logits[:, unit], truth[:, n]) for unit, n in pairs if truth[:, n].std()]
            self.figures[f"{name}: the trained model's AUC against the true concepts"].append(statistics.fmean(aucs))
            agreement = statistics.fmean((labels.concepts[:, unit] == truth[:, n]).mean() for unit, n in pairs)
            self.figures[f"{name}: labels that agree with the true ones"].append(agreement)
        for name, texts in {"phrases": spoken, "unrelated phrases": dict(zip(names, UNRELATED, strict=False))}.items():
            scored = labelled(self.data.folder, f"scored {name}", texts)[1]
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
    bench = Bench(arguments.data, arguments.out, arguments.stages or arguments.out / "stages")
    for seed in range(arguments.seeds):
        getattr(bench, arguments.experiment)(seed)
    for name, values in bench.figures.items():
        print(f"{name}: {statistics.fmean(values):.3f} {json.dumps([round(value, 3) for value in values])}")


if __name__ == "__main__":
    main()
