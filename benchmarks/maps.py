"""Measures how often a concept's map peaks on the shape that has it (the pointing game), against random weights.

Each image has two of the demo's shapes, which differ in colour and form, in two of its four quarters.

Run: python benchmarks/maps.py OUT [KEY=VALUE]...
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

import cbm_jobs
from cbm_core import load_model
from cbm_core.config_parsing import parse_overrides
from cbm_core.saved.model import SavedModel, create_method
from cbm_jobs.demos.synthetic import COLOURS, CORNERS, IMAGE_SIZE, draw_shape

CONCEPTS = [*COLOURS, *CORNERS]


def draw_scenes(folder: Path, counts: dict[str, int]) -> pd.DataFrame:
    """Draw so many images for each split, and return their table. "places" has the quarter of each concept."""
    random = np.random.default_rng(0)
    rows = []
    folder.mkdir(parents=True, exist_ok=True)
    for number, split in enumerate(split for split, count in counts.items() for _ in range(count)):
        scene = Image.new("RGB", (2 * IMAGE_SIZE, 2 * IMAGE_SIZE))
        quarters = random.permutation(4)[:2]
        colours = random.permutation(list(COLOURS))
        forms = random.permutation(list(CORNERS))
        shapes = {quarter: (colour, form) for quarter, colour, form in zip(quarters, colours, forms, strict=False)}
        places = {}
        for quarter in range(4):
            colour, form = shapes.get(quarter, ("red", "circle"))
            radius = random.uniform(9, 14) if quarter in shapes else 0  # leaves only the background
            tile = draw_shape(random, colour, form, int(random.integers(2)), radius)
            scene.paste(tile, (quarter % 2 * IMAGE_SIZE, quarter // 2 * IMAGE_SIZE))
            if quarter in shapes:
                places |= {colour: quarter, form: quarter}
        scene.save(path := folder / f"{number}.png")
        row = {"image": str(path.resolve()), "label": next(c for c in COLOURS if c not in places), "split": split}
        rows.append({**row, **{name: int(name in places) for name in CONCEPTS}, "places": places})
    return pd.DataFrame(rows)


def hit_rates(run: Path, scenes: pd.DataFrame) -> dict[str, float]:
    """Return the share of maps whose peak is in the right quarter, for the colours and for the forms."""
    found: dict[str, list[bool]] = {"colours": [], "forms": []}
    for result, places in zip(
        cbm_jobs.predict(run, scenes["image"], maps=True, quiet=True), scenes["places"], strict=True
    ):
        for name, quarter in places.items():
            concept_map = result["maps"][name]
            top, left = (
                2 * (at + 0.5) / len(concept_map) for at in np.unravel_index(concept_map.argmax(), concept_map.shape)
            )
            found["colours" if name in COLOURS else "forms"].append(2 * int(top) + int(left) == quarter)
    return {kind: round(statistics.fmean(are_hits), 3) for kind, are_hits in found.items()}


def save_with_random_weights(run: Path, out: Path) -> Path:
    model = load_model(run)
    torch.manual_seed(1)
    fresh = create_method(
        model.config, model.schema, False, architecture=model.predictor.encoder.architecture
    ).predictor
    out.mkdir(exist_ok=True)
    SavedModel(fresh, model.schema, model.config, 0).save(out)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--images", type=int, default=1000, help="how many to train on")
    arguments = parser.parse_args()
    scenes = draw_scenes(arguments.out / "scenes", {"train": arguments.images, "val": 100, "test": 200})
    data = arguments.out / "data"
    run = arguments.out / "run"
    test = scenes[scenes["split"] == "test"]
    cbm_jobs.pack_table(
        scenes.drop(columns="places"), data, image="image", label="label", split="split", concepts="*", quiet=True
    )
    settings = {"augment": "none", **parse_overrides(arguments.settings)}
    error = cbm_jobs.train("concepts", data, run, settings, quiet=True)["test"]["concept_error"]
    control = save_with_random_weights(run, arguments.out / "random")
    print(
        json.dumps(
            {"concept_error": round(error, 3), "trained": hit_rates(run, test), "random": hit_rates(control, test)}
        )
    )


if __name__ == "__main__":
    main()
