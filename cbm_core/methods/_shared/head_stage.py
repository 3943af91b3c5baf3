"""The second stage of a method that freezes a trained network and fits a new head on it."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from cbm_core.config import MethodConfig, RunConfig, ScheduleConfig


class HeadStageConfig(MethodConfig):
    """The keys of a second stage that trains only a head. The run's other keys train the first stage."""

    head_lr: PositiveFloat | None = Field(
        default=None,
        description="The learning rate of the second stage, which trains only the label head. If unset, it is "
        "`optimizer.lr`. The recipe `sequential` sets 0.002, and `independent` sets 0.01.",
    )
    head_weight_decay: NonNegativeFloat | None = Field(
        default=None, description="The weight decay of the second stage. By default it is `optimizer.weight_decay`."
    )
    head_epochs: PositiveInt | None = Field(
        default=None, description="The number of epochs of the second stage. By default it is `epochs`."
    )


def head_stage(run: RunConfig) -> RunConfig:
    """Return the config of the stage that trains only the head: `run`, with its `head_*` keys applied."""
    method = run.method
    assert isinstance(method, HeadStageConfig)
    given = {"lr": method.head_lr, "weight_decay": method.head_weight_decay}
    changes = {
        "optimizer": run.optimizer.model_copy(update={key: value for key, value in given.items() if value is not None}),
        "schedule": run.schedule if run.head_schedule == "same" else ScheduleConfig(name=run.head_schedule),
        "epochs": method.head_epochs or run.epochs,
        "select": "auto" if run.select.startswith("concept") else run.select,
        "augment": "none",  # so each image passes through the frozen network once
        "train_sizes": (),
    }
    return run.model_copy(update=changes)
