"""Measures how many phrases `cbm concepts` drops, among phrases that are true of no image, of all, and of some.

DATA holds birds/ (crops of CUB) and labelme/ (scenes), each with its images and a labels.csv. OUT keeps embeddings.
Which phrases are true of these images is model-labelled, apart from the birds' 112 concepts.

Run: python benchmarks/absent_phrases.py DATA OUT
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
import transformers
from PIL import Image
from sklearn.metrics import roc_auc_score

from cbm_core.events import ignore_event
from cbm_core.phrases.presence import EVERYDAY_PHRASES, measure_presence
from cbm_core.phrases.vision_language import VisionLanguageModel
from cbm_jobs.phrases.label_concepts import DEFAULT_MODEL

UNRELATED = (
    "rusty kettle, expensive tractor, folding ladder, a broken piano, a plastic helmet, a wheel, "
    "a trunk and tusks, a mane, four legs, a steering wheel, a human face, a bone spur, a tumour, "
    "a crack in the weld, a slice of pizza, a striped shirt, a barcode, fur, antlers, a computer keyboard"
)
BIRD_PARTS = (
    "a hooked bill, a black cap, a forked tail, a yellow belly, a red head, blue feathers, swimming on water, "
    "in flight, perched on a branch, a long neck, a striped breast, a white belly, a long thin bill, "
    "green leaves, blue sky, a bird feeder, brown wings, a black bird, an orange bill, webbed feet"
)
ODD_BIRDS = (
    "a bird wearing a hat, a bird with two heads, a purple wing, a pink tail, a peacock's tail, "
    "a bird with teeth, a bird in a cage, a roast chicken, a bird riding a bicycle, a polka-dot bill, "
    "a rainbow-coloured bill, a penguin, an ostrich, an owl, a glowing eye"
)
ANY_BIRD = "a bird, an animal, feathers, a beak, a photo, wings, a photo of a bird, wildlife, a living thing, an eye"
SCENE_PARTS = (
    "a beach, the sea, waves, trees, a forest, a road, cars, a highway, buildings, windows, a skyscraper, "
    "mountains, snow, a field, grass, a street, a sunset, clouds, blue sky, rocks, a river, people, "
    "a shop front, a bridge"
)
ODD_SCENES = (
    "a volcano erupting, a pyramid, a camel, an igloo, a burning building, an elephant, a lunar crater, "
    "a coral reef, a kitchen, a hot air balloon, a football stadium, a tornado"
)
ANY_SCENE = "outdoors, a photo, a place, a view, a scene, an outdoor photo"
PHRASES = {
    "birds": {"unrelated": UNRELATED, "related, but absent": ODD_BIRDS, "of all": ANY_BIRD, "of some": BIRD_PARTS},
    "labelme": {"unrelated": UNRELATED, "related, but absent": ODD_SCENES, "of all": ANY_SCENE, "of some": SCENE_PARTS},
}


def sample_rows(folder: Path) -> pd.DataFrame:
    """Return the table's rows for a few hundred images outside the test split."""
    rows = pd.read_csv(folder / "labels.csv")
    if folder.name == "labelme":
        return rows[rows["split"] == "train"].drop_duplicates("image").sample(160, random_state=0)
    is_answered = rows["image"].isin(pd.read_csv(folder / "crowd-answers.csv")["image"])
    return rows[(rows["split"] != "test") & is_answered].sample(240, random_state=0)


@torch.no_grad()
def embed_images(files: list[Path], cache_file: Path) -> torch.Tensor:
    """Return the images' embeddings, of shape (images, width). They are computed once, and kept in `cache_file`."""
    if not cache_file.is_file():
        model = transformers.AutoModel.from_pretrained(DEFAULT_MODEL).vision_model
        processor = transformers.AutoImageProcessor.from_pretrained(DEFAULT_MODEL)
        images = (processor(Image.open(file).convert("RGB"), return_tensors="pt") for file in files)
        torch.save(torch.cat([model(**image).pooler_output for image in images]), cache_file)
    return torch.load(cache_file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    model = VisionLanguageModel(DEFAULT_MODEL)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, lists in PHRASES.items():
        folder = arguments.data / name
        rows = sample_rows(folder)
        features = embed_images([folder / image for image in rows["image"]], arguments.out / f"{name}.pt")
        kinds = {kind: text.split(", ") for kind, text in lists.items()}
        if concepts := [column for column in rows if column.startswith("has_")]:
            kinds["concepts"] = [concept.replace("::", " ").replace("_", " ") for concept in concepts]
        everyday = model.scores(features, model.embed(EVERYDAY_PHRASES, arguments.out, ignore_event))
        for kind, phrases in kinds.items():
            scores = model.scores(features, model.embed(phrases, arguments.out, ignore_event))
            found = measure_presence(scores, everyday)
            is_dropped = (found.is_absent | found.is_constant).numpy()
            print(f"{name}, {kind}: {is_dropped.sum()} of {len(phrases)} dropped")
            if kind == "concepts":
                aucs = pd.Series([roc_auc_score(rows[concept], scores[:, n]) for n, concept in enumerate(concepts)])
                print(f"  mean AUC: {aucs[is_dropped].mean():.2f} if dropped, {aucs[~is_dropped].mean():.2f} if kept")
            else:
                print("  mistakes:", ", ".join(pd.Series(phrases)[is_dropped == (kind == "of some")]))


if __name__ == "__main__":
    main()
