"""Checks that the val split is large enough to choose by. On a few images, the best score is only the luckiest."""

from cbm_core.config import RunConfig
from cbm_distributed.worker.stage_data import apply_subset
from cbm_shards.format.concept_coverage import has_concepts
from cbm_shards.format.dataset import Dataset


def why_val_is_too_small(dataset: Dataset, config: RunConfig, metric: str | None) -> str | None:
    """Return why val is too small to choose an epoch or a setting by `metric`, or None if it is large enough.

    Args:
        dataset: The data. Without a val split, the result is None.
        config: Gives the subset of val, and the limit `fewest_val_images`.
        metric: If its name starts with "concept", only images that have concepts count. None needs no images.
    """
    if not (metric and config.fewest_val_images and "val" in dataset.manifest.splits):
        return None
    val = apply_subset(dataset.samples("val"), "val", config)
    is_of_concepts = metric.startswith("concept")
    count = int(has_concepts(val.annotations).sum()) if is_of_concepts else len(val)
    if count >= config.fewest_val_images:
        return None
    images = "1 image" if count == 1 else f"{count:,} images"
    if is_of_concepts:
        images += " with concepts"
    return f"val has {images}, too few to choose by {metric} (fewest_val_images={config.fewest_val_images})"
