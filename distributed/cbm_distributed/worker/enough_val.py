"""Whether the val split knows enough to choose by. On a few images, the best score is the luckiest one."""

from cbm_core.config import RunConfig
from cbm_distributed.worker.stage_data import chosen_samples
from cbm_shards.format.concept_coverage import has_concepts
from cbm_shards.format.dataset import Dataset


def too_little_val(dataset: Dataset, config: RunConfig, metric: str | None) -> str | None:
    """Why this metric must not choose anything, or None if it may."""
    if not (metric and config.fewest_val_images and "val" in dataset.manifest.splits):
        return None
    val, is_of_concepts = chosen_samples(dataset.samples("val"), "val", config), metric.startswith("concept")
    count = int(has_concepts(val.annotations).sum()) if is_of_concepts else len(val)
    if count >= config.fewest_val_images:
        return None
    images = f"{count:,} image{'s' * (count != 1)}{' with concepts' * is_of_concepts}"
    return f"val has {images}, too few to choose by {metric} (fewest_val_images={config.fewest_val_images})"
