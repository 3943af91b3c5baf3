"""The method `intcem`."""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.methods._shared.concept_methods import JointLossMethod
from cbm_core.methods.cem import CemConfig, EmbeddingBottleneck
from cbm_core.models.bottleneck import CorrectableWithPolicy
from cbm_core.models.concepts import group_positions
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import row_losses
from cbm_core.models.label_kinds import finding_losses
from cbm_core.models.method import Loss
from cbm_core.schema import Schema

POLICY_WIDTH = 128
ALREADY_ASKED_SCORE = -1e4  # finite, so that a row with nothing left to ask has finite losses


class IntCemConfig(CemConfig):
    """The keys of `intcem`: those of `cem`, and those of the questions that it asks in training."""

    questions: PositiveInt = Field(
        default=6, description="In training, each row is asked between 1 and this many questions."
    )
    discount: float = Field(
        default=1.1,
        ge=1,
        description="The loss after t questions weighs discount^t times as much as the loss before them.",
    )
    policy_weight: NonNegativeFloat = Field(
        default=1.0, description="The weight of the loss of the policy, which chooses the questions."
    )


class EmbeddingsWithPolicy(EmbeddingBottleneck, CorrectableWithPolicy):
    """The bottleneck of `cem`, with a small network that scores which group of concepts to ask about next."""

    group_of_unit: Tensor

    def __init__(self, encoder: Encoder, schema: Schema, config: IntCemConfig) -> None:
        super().__init__(encoder, schema, config)
        groups, group_of_concept = group_positions(schema.concepts)
        self.register_buffer("group_of_unit", group_of_concept[self.layout.concept_of_unit], persistent=False)
        self.policy_inputs = nn.Linear(self.layout.width * config.embedding_size, POLICY_WIDTH)
        self.policy_asked = nn.Linear(len(groups), POLICY_WIDTH, bias=False)
        self.policy_scores = nn.Linear(POLICY_WIDTH, len(groups))

    def question_scores(self, inputs: Tensor, is_asked: Tensor) -> Tensor:
        """Return the policy's (rows, groups) scores. Groups that were already asked get the lowest."""
        hidden = F.leaky_relu(self.policy_inputs(inputs) + self.policy_asked(is_asked.to(inputs.dtype)))
        scores: Tensor = self.policy_scores(hidden).masked_fill(is_asked, ALREADY_ASKED_SCORE)
        return scores


class IntCem(JointLossMethod[IntCemConfig]):
    """`cem` that is trained to be corrected, and learns which question to ask next (Espinosa Zarlenga et al. 2023).

    A question reveals the true values of one group of concepts. In training, a policy asks each row a few questions,
    and learns by imitating the question whose answer would help most. The label's loss is a weighted mean of L before
    the questions and L after them.
    """

    Config = IntCemConfig
    takes_auxiliary_tower = False
    predictor: EmbeddingsWithPolicy

    def __init__(self, config: IntCemConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = EmbeddingsWithPolicy(encoder, schema, config)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Ask each row a random number of questions. Return the losses of the label, the concepts and the policy."""
        model = self.predictor
        config = self.config
        state = model.concepts(batch.per_row(model.encoder(batch.image)))
        predicted = model.head_inputs(state, None)
        rows = len(predicted)
        groups = model.policy_scores.out_features
        # (rows, units, embedding size): how each unit's inputs to the label head change when its true value is given.
        changes = model.head_inputs(state, model.layout.as_units(batch.concepts)) - predicted
        changes = changes.unflatten(1, (model.layout.width, config.embedding_size))

        def inputs_with(asked: Tensor) -> Tensor:
            """Return the label head's inputs, given the answers for the groups that are 1 in `asked`."""
            return torch.add(predicted, (changes * asked.index_select(1, model.group_of_unit)[..., None]).flatten(1))

        # Half the rows start with no answers, as at test time. The others start with a random share of the answers,
        # so that the model also learns what to do after many questions.
        rates = 4 * config.intervention_rate * predicted.new_empty(rows, 1).uniform_(-1, 1)
        asked = (predicted.new_empty(rows, groups).uniform_() < rates).float()
        loss_before = row_losses(self.label, model.head(inputs_with(asked)), batch)

        most_questions = min(config.questions, groups)
        questions = torch.randint(1, most_questions + 1, (rows,), device=predicted.device)
        layer_changes = self._first_layer_changes(changes.detach())
        imitation = torch.zeros_like(loss_before)
        for turn in range(most_questions):
            inputs = inputs_with(asked).detach()
            is_asked = asked.detach() > 0.5
            is_asking = (turn < questions) & ~is_asked.all(1)
            scores = model.question_scores(inputs, is_asked)
            outcomes = self._losses_after_each_question(inputs, layer_changes, batch.label)
            best = outcomes.masked_fill(is_asked, torch.inf).argmin(1)
            imitation = imitation + F.cross_entropy(scores, best, reduction="none") * is_asking / questions
            asked = asked + F.gumbel_softmax(scores, hard=True) * is_asking[:, None]

        loss_after = row_losses(self.label, model.head(inputs_with(asked)), batch)
        weight = config.discount**questions
        scale = 1 / (1 + self.total_weight)
        return {
            "label": Loss(batch.mean((loss_before + weight * loss_after) / (1 + weight)), scale),
            "concept": Loss(self.concept_loss(state.logits, batch), self.total_weight * scale),
            "policy": Loss(batch.mean(imitation), config.policy_weight * scale),
        }

    @torch.no_grad()
    def _first_layer_changes(self, changes: Tensor) -> Tensor:
        """Return (rows, groups, width): what each group's true values add to the output of the head's first layer."""
        model = self.predictor
        weight = model.head.get_parameter("layers.0.weight").unflatten(1, changes.shape[1:])
        terms = changes.new_zeros(len(changes), model.policy_scores.out_features, len(weight))
        return terms.index_add_(1, model.group_of_unit, torch.einsum("rue,wue->ruw", changes, weight))

    @torch.no_grad()
    def _losses_after_each_question(self, inputs: Tensor, layer_changes: Tensor, label: Tensor) -> Tensor:
        """Return (rows, groups): a measure of the label's loss if that group were asked next."""
        head = self.predictor.head
        outputs = head.after_first_layer(head.layers[0](inputs)[:, None] + layer_changes)
        if self.label.is_real:
            return (outputs - label[:, None]).abs()
        if self.label.findings:
            return finding_losses(outputs, label[:, None].expand_as(outputs)).sum(2)
        # The log odds against the true class. Unlike cross-entropy, they still differ when its probability rounds to 1.
        true_class = label[:, None, None].expand(-1, layer_changes.shape[1], 1)
        return outputs.scatter(2, true_class, -torch.inf).logsumexp(2) - outputs.gather(2, true_class)[..., 0]


METHOD = IntCem
