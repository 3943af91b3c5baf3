"""The results of `audit`, `consensus` and `clean`. Each is a plain dict, and all but `rows` is JSON."""

from typing import Literal, NotRequired, TypedDict

import pandas as pd

from cbm_core.label_noise.agreement import Agreement

JudgeKind = Literal["frozen", "pretrained", "folds", "model", "probabilities"]


class NoiseSummary(TypedDict):
    """How many of some labels, or of some concept values, are wrong."""

    count: int  # the number of values that were audited
    wrong: float  # an estimate of how many are wrong. If `reviewed` is 0, trust only the range
    low: float  # the lower end of the range for the number of wrong values
    high: float  # the upper end of that range
    reviewed: int  # the number of verdicts on the random sample that the range rests on
    disputed: int  # the number of values for which another value is suggested
    right_suggestions: float  # a cautious estimate of how many of those suggestions are right
    agreement: Agreement | None  # between annotators. None if no image has two answers
    is_judged: bool  # false if neither the judge nor a second annotator can check the values
    model_disagrees: int  # the number of values that differ from the judge's prediction
    is_lower_bound: bool  # true if the scores rank the values, but may be far too low
    sampled: NotRequired[int]  # if present, all but `count` is estimated from a random sample of so many values


class Suspect(TypedDict):
    """One row of an audit's table."""

    image: str  # the image's name
    label: NotRequired[str | float]  # in the table of labels: the label that was given
    finding: NotRequired[str]  # in the table of findings: the finding's name
    concept: NotRequired[str]  # in the table of concepts: the concept's name
    value: NotRequired[str]  # in the table of findings or of concepts: the value that was given
    suggested: str | float  # the likeliest value
    score: float  # the probability that the row is wrong. For a real label, its error in standard deviations
    annotator: NotRequired[str | None]  # who gave the value, if the data has a column of annotators
    confidence: float | None  # a cautious probability that `suggested` is right. None for a real label
    split: str  # train, val or test, or all for a table of labels


class ConceptNoiseSummary(NoiseSummary):
    """How many values of one concept are wrong."""

    concept: str  # the concept's name


class ConceptAudit(NoiseSummary):
    """How many values of all concepts together are wrong, and which."""

    file: str  # the CSV file that lists the values
    listed: int  # the number of values in that table. A large audit lists only suspects and the spot check
    suspects: list[Suspect]  # the ten most suspect values
    by_concept: list[ConceptNoiseSummary]  # the concept with the largest share of wrong values first


class UsualMistake(TypedDict):
    """A class that one annotator gave in error at least twice."""

    truth: str | None  # the class that is suggested for most of these rows, if there is one
    given: str  # the class that the annotator gave
    rows: int  # how often


class AnnotatorSummary(TypedDict, total=False):
    """How reliable one annotator is. A figure that does not apply is left out."""

    annotator: str  # the annotator's name
    rows: int  # the number of labels that they gave
    mean_score: float  # the mean score of those labels
    model_agreement: float  # the share of those labels that equal the judge's prediction
    reliability: float  # an estimate of the share of those labels that are right
    low: float  # the lower end of its 95% interval
    high: float  # the upper end of its 95% interval
    confusions: list[UsualMistake]  # their three most frequent mistakes
    concept_rows: int  # as `rows`, for concept values, or for those in the sample if the concepts were `sampled`
    concept_reliability: float  # as `reliability`, for concept values
    concept_low: float  # as `low`, for concept values
    concept_high: float  # as `high`, for concept values


class AuditResult(TypedDict):
    """The result of `audit`. The keys that are not required are present if class labels were audited."""

    count: int  # the number of labels that were audited
    wrong: float | None  # an estimate of how many are wrong. If `reviewed` is 0, trust only the range
    low: NotRequired[float]  # the lower end of the range for the number of wrong labels
    high: NotRequired[float]  # the upper end of that range
    reviewed: NotRequired[int]  # the number of verdicts on the random sample that the range rests on
    disputed: int | None  # the number of labels for which another class is suggested
    right_suggestions: NotRequired[float]  # a cautious estimate of how many of those suggestions are right
    agreement: NotRequired[Agreement | None]  # between annotators. None if no image has two labels
    is_judged: NotRequired[bool]  # false if neither the judge nor a second annotator can check the labels
    model_disagrees: NotRequired[int]  # the number of labels that differ from the judge's prediction
    is_lower_bound: NotRequired[bool]  # true if the scores rank the labels, but may be far too low
    splits: NotRequired[dict[str, NoiseSummary]]  # the same figures for each split
    doubted_classes: NotRequired[list[str]]  # the classes in which over three quarters of the labels are disputed
    suspects: list[Suspect]  # the ten most suspect labels
    findings: NotRequired[ConceptAudit]  # the audit of findings, each of which counts as a concept here
    concepts: ConceptAudit | None  # None if no concept was audited
    judge: JudgeKind  # the kind of model that judged train, or "model" if train was not audited
    folds: int | None  # the number of networks that judged train, if `judge` is "folds"
    annotator_column: str | None  # the privileged column that names the annotators
    annotators: list[AnnotatorSummary]  # the most reliable first
    rows: NotRequired[pd.DataFrame]  # without `out`: the table of labels or findings, in the order of the input


class ConsensusRow(TypedDict):
    """One row of a consensus's table."""

    image: str  # the image's name
    label: str  # the class that was chosen
    confidence: float  # a cautious probability that it is right. For a majority, its share of the votes
    labels: int  # the number of votes on the image
    agreeing: int  # the number of votes for the chosen class
    split: str  # train, val or test


class ConsensusResult(TypedDict):
    """The result of `consensus`."""

    method: str  # dawid-skene or majority, or model if a run or probabilities took part
    images: int  # the number of images, each of which got one label
    wrong: float | None  # a cautious estimate of how many of these labels are wrong. None for a majority
    overruled: int  # the number of images whose label is not the majority's
    agreement: Agreement | None  # between annotators. None if no image has two labels
    least_sure: list[ConsensusRow]  # the ten images with the lowest confidence
    rows: NotRequired[pd.DataFrame]  # without `out`: the whole table, in the order of the input


class SplitChanges(TypedDict):
    """What a cleaning changed in one split."""

    images: int  # the number of images that are left
    dropped: int  # the number of labels that were dropped
    relabelled: int  # the number of labels that got another value
    reweighted: int  # the number of labels that got another weight
    concept_values: int  # the number of concept values that were changed or made unknown
    finding_values: NotRequired[int]  # the same for findings, if the data has those


class SecondLabel(TypedDict):
    """An image that is worth labelling again."""

    image: str  # the image's name
    suggested: str  # its likeliest class
    worth: float  # the probability that this class is wrong


class CleaningResult(TypedDict):
    """The result of `clean`."""

    splits: dict[str, SplitChanges]  # by the split's name
    second_labels: list[SecondLabel]  # the ten images for which a second label is worth most
