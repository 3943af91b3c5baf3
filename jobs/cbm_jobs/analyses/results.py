"""The results of `evaluate`, `leakage` and `probe`. Each is a plain dict, which can be written as JSON."""

from typing import Literal, NotRequired, TypedDict

from cbm_core.evaluation.confusion import Confusion
from cbm_core.evaluation.label_metrics import FindingScores
from cbm_core.evaluation.recitation import ConceptSight, Sight
from cbm_core.evaluation.slices import SliceScore


class ConfusionMatrices(TypedDict):
    """Each matrix gives, for each true value, its `count`, its `recall` and how often each value was `predicted`."""

    label: Confusion  # empty if the model predicts no classes
    concepts: dict[str, Confusion]  # by the concept's name, for those that are not real


class EvaluationResult(TypedDict, total=False):
    """The result of `evaluate`. It has the metrics that apply to the model and the data, and those of any plug-in."""

    count: int  # the number of annotation rows that were scored
    accuracy: float  # the share of rows whose class is predicted
    top5_accuracy: float  # the share whose class is among the five likeliest, if there are over five classes
    balanced_accuracy: float  # the mean recall of the classes that occur
    auc: float  # the mean area under the ROC curve: of each class against the others, or of each finding
    average_precision: float  # the mean over the findings
    f1: float  # the mean over the findings, at their thresholds
    quadratic_kappa: float  # for grades: Cohen's kappa with quadratic weights
    nll: float  # the mean negative log-likelihood of the class, or of a known finding
    calibration_error: float  # the expected calibration error, with 15 bins
    rmse: float  # the root mean squared error of a real label
    mae: float  # the mean absolute error of a real label, or in steps between grades
    concept_error: float  # the share of wrong values. Each `concept_` metric is a mean over the concepts
    concept_f1: float  # the F1 of a binary concept's yes, or the macro F1 of a categorical concept
    concept_macro_f1: float  # the mean F1 of all of a concept's values
    concept_auc: float  # the area under the ROC curve
    concept_rmse: float  # the root mean squared error of a real concept, in standard deviations
    concepts: dict[str, dict[str, float]]  # with `per_concept`: each concept's count and scores
    findings: dict[str, FindingScores]  # each finding's scores and threshold, if the label has findings
    per_class: ConfusionMatrices  # with `per_class`
    by: dict[str, list[SliceScore]]  # for each column of metadata: the score of each value, the worst first


class LeakageResult(TypedDict):
    """The result of `leakage`. Skill is the share of the way from a fixed guess to a perfect score."""

    verdict: Literal["yes", "partly", "no"]  # whether the prediction rests on the concepts
    reason: Literal["no_skill", "swap", "rounding"] | None  # the test that failed, unless the verdict is yes
    sight: Sight  # whether the concepts as a whole are seen. Trust the model's reasons only with "yes" and "seen"
    concepts: list[ConceptSight]  # each concept's verdict. A model of findings or of a real label has none
    sentence: str  # both verdicts and their figures, in words
    metric: Literal["accuracy", "auc", "rmse"]  # what `figures` holds
    figures: dict[str, float]  # as_predicted, rounded, true, swapped, new_head_on_true, new_head_on_random, chance
    count: int  # the number of rows that were scored. A larger split gives a stratified sample of 32,768
    units: int  # the width of the bottleneck
    follows: NotRequired[float]  # the skill with swapped concepts, as a share of the skill that the concepts allow
    kept: NotRequired[float]  # the skill with rounded concepts, as a share of the model's skill
    random: NotRequired[float]  # the skill of a head on random concepts, as a share of the model's skill


class LayerProbe(TypedDict):
    """How well the concepts can be read from one layer."""

    layer: str  # the layer's name
    width: int  # the number of its outputs
    val: NotRequired[dict[str, float]]  # the concept metrics on val, if the data has that split
    test: NotRequired[dict[str, float]]  # the concept metrics on test, if the data has that split


class ProbeResult(TypedDict):
    """The result of `probe`."""

    layers: list[LayerProbe]  # from the input to the output
    best: str | None  # the layer that does best on val. None without a val split
    split: Literal["val", "test"]  # the split whose scores are shown
    counts: dict[str, int]  # the number of rows that were used of each split. Of a large one, they are a sample
