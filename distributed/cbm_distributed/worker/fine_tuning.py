"""Goes on from heads on a frozen backbone to train the whole network, and keeps whichever model is better on val."""

from dataclasses import replace

from cbm_core.config import OptimizerConfig, RunConfig, ScheduleConfig
from cbm_core.default_rules import GENTLE_FINE_TUNING, LR_OF_SOLVED_HEADS
from cbm_core.evaluation.metrics import main_metrics, metric_as_cost
from cbm_core.events import Notice
from cbm_core.saved.model import SavedModel
from cbm_distributed.worker.stage_plan import plan_stages
from cbm_distributed.worker.stage_runner import StageRunner, TrainedStage


def fine_tuning_config(config: RunConfig) -> RunConfig:
    """Return the config that trains the whole network of a frozen run with this `config`.

    Settings of the optimizer and the schedule that differ from their defaults stay as they are.
    """
    gentle = {key.partition(".")[2]: value for key, value in GENTLE_FINE_TUNING.items()}
    warm_up = {"warmup_epochs": gentle.pop("warmup_epochs")}
    changes = {
        "backbone": config.backbone.model_copy(update={"frozen": False}),
        "optimizer": OptimizerConfig(
            **{"lr": LR_OF_SOLVED_HEADS, **gentle, **config.optimizer.model_dump(exclude_defaults=True)}
        ),
        "schedule": ScheduleConfig(**{**warm_up, **config.schedule.model_dump(exclude_defaults=True)}),
        "epochs": config.fine_tune_epochs,
        "fine_tune_epochs": 0,
    }
    return config.model_copy(update=changes)


def fine_tune(runner: StageRunner, frozen: TrainedStage, config: RunConfig) -> tuple[TrainedStage, RunConfig]:
    """Fine-tune a run's frozen model. Every rank must call this.

    Args:
        runner: Trains the stages.
        frozen: The run's last stage so far.
        config: The run's config.

    Returns:
        The stage that is better on val, and the config that describes its model. In a tie, the frozen one.
    """
    schema = runner.dataset.schema
    start = runner.store / f"frozen-model-{frozen.key}"
    if runner.worker.ranks.is_leader:
        SavedModel(frozen.method.predictor, schema, config, frozen.epoch).save(start)
    runner.worker.ranks.barrier()
    tuning = fine_tuning_config(config)
    tuned = runner.train(plan_stages(tuning.model_copy(update={"init_from": str(start)})), "fine-tuning/")

    assert frozen.val is not None
    assert tuned.val is not None
    metric = main_metrics(schema, frozen.method.predictor)[0]
    before, after = frozen.val[metric], tuned.val[metric]
    is_better = metric_as_cost(metric, after) < metric_as_cost(metric, before)
    kept = "fine-tuned" if is_better else "frozen"
    runner.worker.emit(
        Notice(f"On val, fine-tuning took {metric} from {before:.4f} to {after:.4f}. Kept the {kept} one.")
    )
    return (replace(tuned, has_wrong_labels=frozen.has_wrong_labels), tuning) if is_better else (frozen, config)
