"""The second stage of a method that freezes a trained network and fits a new head on it."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from cbm_core.config import MethodConfig, RunConfig, ScheduleConfig


class HeadStageConfig(MethodConfig):
    """The run's own keys train the first stage, and these replace them for the head."""

    head_lr: PositiveFloat | None = None
    head_weight_decay: NonNegativeFloat | None = None
    head_epochs: PositiveInt | None = None


def head_stage(run: RunConfig) -> RunConfig:
    own = run.method
    assert isinstance(own, HeadStageConfig)
    given = {"lr": own.head_lr, "weight_decay": own.head_weight_decay}
    changes = {
        "optimizer": run.optimizer.model_copy(update={k: v for k, v in given.items() if v is not None}),
        "schedule": run.schedule if run.head_schedule == "same" else ScheduleConfig(name=run.head_schedule),
        "epochs": own.head_epochs or run.epochs,
        "select": "auto" if run.select.startswith("concept") else run.select,
        "augment": "none",  # so each image passes through the frozen network once
        "train_sizes": (),
    }
    return run.model_copy(update=changes)
