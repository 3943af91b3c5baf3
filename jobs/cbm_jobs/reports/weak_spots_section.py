"""The section of the page that shows where the model fails."""

from typing import Any

from cbm_core.evaluation.metrics import Evaluation
from cbm_jobs.common.pictures import data_url, read_packed_image
from cbm_jobs.reports.concept_sections import PICTURE_SIDE
from cbm_shards.format.dataset import Dataset


def weak_spots_section(scores: Evaluation, dataset: Dataset, split: str) -> dict[str, Any] | None:
    """Return the scores by each column of metadata, or else the worst clusters with pictures. None if it has neither.

    `scores` are those of the `split` of `dataset`.
    """
    if scores.slices is None and scores.clusters is None:
        return None
    samples, names = dataset.samples(split), dataset.image_names(split)

    def pictures(positions: list[int]) -> list[dict[str, str]]:
        return [
            {"name": names[sample].as_py(), "url": data_url(read_packed_image(samples, sample), PICTURE_SIDE, 70)}
            for sample in positions
        ]

    clusters = [
        {**cluster, "wrong": pictures(cluster["wrong"]), "right": pictures(cluster["right"])}
        for cluster in scores.clusters or ()
    ]
    return {"columns": scores.slices or {}, "clusters": clusters}
