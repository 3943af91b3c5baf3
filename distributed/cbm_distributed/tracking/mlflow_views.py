"""The view of an experiment's runs that `cbm ui` opens, in the form that MLflow's UI saves."""

import json
import time
from typing import Any

from cbm_distributed.run_folder import SweepIndex
from cbm_distributed.tracking.session import CHOSEN_TAG, SAVED_VIEW

VIEW_TAG = f"mlflow.sharedViewState.{SAVED_VIEW}"
NAME_COLUMN = "attributes.`Run Name`"
MOST_KEYS = 8  # more would not fit on a screen
COLUMNS = [
    "params.`method.name`",
    "params.`backbone.name`",
    *(f"metrics.`{split}/{name}`" for split in ("val", "test") for name in ("accuracy", "rmse")),
    *(f"metrics.`test/{name}`" for name in ("auc", "quadratic_kappa", "nll", "concept_error", "concept_rmse")),
]


def runs_view() -> str:
    """Return the view for an experiment of single runs, as the value of `VIEW_TAG`."""
    return _as_tag_value({"selectedColumns": COLUMNS})


def sweep_view(sweep: SweepIndex) -> str:
    """Return the view for `sweep`: a column for each key that it varies, and charts of its metric against them."""
    keys = sweep.keys[:MOST_KEYS]
    metric = {"key": sweep.metric, "type": "METRIC"}
    axes = [{"key": key, "type": "PARAM"} for key in keys]
    charts: list[dict[str, Any]] = [{"type": "SCATTER", "xaxis": axis, "yaxis": metric} for axis in axes]
    if len(axes) == 2:
        charts.append({"type": "CONTOUR", "xaxis": axes[0], "yaxis": axes[1], "zaxis": metric})
    elif len(axes) > 2:
        charts.append({"type": "PARALLEL", "selectedParams": keys, "selectedMetrics": [sweep.metric]})
    sweep_columns = [
        *(f"params.`{key}`" for key in (*keys, "seed")),
        f"metrics.`{sweep.metric}`",
        f"tags.`{CHOSEN_TAG}`",
        "tags.`stopped`",
    ]
    view = {
        "selectedColumns": list(dict.fromkeys([*sweep_columns, *COLUMNS])),
        "columnOrder": [NAME_COLUMN, *sweep_columns],
        "columnWidths": {NAME_COLUMN: 400, **{f"params.`{key}`": 60 + 7 * len(key) for key in keys}},
        "runsHiddenMode": "SHOW_ALL",  # charts otherwise show ten runs
        "compareRunSections": [{"uuid": "sweep", "name": "Sweep", "display": True, "isReordered": True}],
        "compareRunCharts": [
            {"uuid": f"sweep-{number}", "metricSectionId": "sweep", "runsCountToCompare": 1000, **chart}
            for number, chart in enumerate(charts)
        ],
        "isAccordionReordered": True,
    }
    return _as_tag_value(view)


def _as_tag_value(view: dict[str, Any]) -> str:
    """Serialise `view` for MLflow. It gets a name, so that the Views menu lists it."""
    return json.dumps(
        {"name": SAVED_VIEW, "createdAt": int(time.time()) * 1000, "state": json.dumps(view, separators=(",", ":"))}
    )
