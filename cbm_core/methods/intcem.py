"""The intervention-aware concept embedding model (Espinosa Zarlenga et al. 2023).

It is trained through short runs of questions, which a policy learns to choose by imitating the best choice.
"""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.methods._shared.concept_methods import LabelAndConcepts
from cbm_core.methods.cem import CemConfig, Embeddings
from cbm_core.models.bottleneck import Asking
from cbm_core.models.concepts import group_positions
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import row_losses
from cbm_core.models.method import Loss
from cbm_core.schema import Schema

POLICY_WIDTH = 128
NEVER = -1e4  # finite, so that a row with nothing left to ask has finite losses


class IntCemConfig(CemConfig):
    questions: PositiveInt = 6
    discount: float = Field(default=1.1, ge=1)
    policy_weight: NonNegativeFloat = 1.0


class AskingEmbeddings(Embeddings, Asking):
    group_of_unit: Tensor

    def __init__(self, encoder: Encoder, schema: Schema, config: IntCemConfig) -> None:
        super().__init__(encoder, schema, config)
        groups, group_of_concept = group_positions(schema.concepts)
        self.register_buffer("group_of_unit", group_of_concept[self.layout.concept_of_unit], persistent=False)
        self.policy_inputs = nn.Linear(self.layout.width * config.embedding_size, POLICY_WIDTH)
        self.policy_asked = nn.Linear(len(groups), POLICY_WIDTH, bias=False)
        self.policy_scores = nn.Linear(POLICY_WIDTH, len(groups))

    def question_scores(self, inputs: Tensor, is_asked: Tensor) -> Tensor:
        hidden = F.leaky_relu(self.policy_inputs(inputs) + self.policy_asked(is_asked.to(inputs.dtype)))
        scores: Tensor = self.policy_scores(hidden).masked_fill(is_asked, NEVER)
        return scores


class IntCem(LabelAndConcepts[IntCemConfig]):
    Config = IntCemConfig
    takes_auxiliary_tower = False
    predictor: AskingEmbeddings

    def __init__(self, config: IntCemConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = AskingEmbeddings(encoder, schema, config)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        model, config, groups = self.predictor, self.config, self.predictor.policy_scores.out_features
        state = model.concepts(batch.per_row(model.encoder(batch.image)))
        own = model.head_inputs(state, None)
        changes = model.head_inputs(state, model.layout.as_units(batch.concepts)) - own
        changes = changes.unflatten(1, (model.layout.width, config.embedding_size))

        def inputs_with(asked: Tensor) -> Tensor:
            return torch.add(own, (changes * asked.index_select(1, model.group_of_unit)[..., None]).flatten(1))

        # Half the rows start from no answers, as in use. The others start from some, so that long runs are trained too.
        rates = 4 * config.intervention_rate * own.new_empty(len(own), 1).uniform_(-1, 1)
        asked = (own.new_empty(len(own), groups).uniform_() < rates).float()
        before = row_losses(self.label, model.head(inputs_with(asked)), batch)
        turns = min(config.questions, groups)
        length = torch.randint(1, turns + 1, (len(own),), device=own.device)
        terms, imitation = self._terms(changes.detach()), torch.zeros_like(before)
        for turn in range(turns):
            inputs, is_asked = inputs_with(asked).detach(), asked.detach() > 0.5
            is_asking = (turn < length) & ~is_asked.all(1)
            scores = model.question_scores(inputs, is_asked)
            best = self._losses_after(inputs, terms, batch.label).masked_fill(is_asked, torch.inf).argmin(1)
            imitation = imitation + F.cross_entropy(scores, best, reduction="none") * is_asking / length
            asked = asked + F.gumbel_softmax(scores, hard=True) * is_asking[:, None]
        after, weight = row_losses(self.label, model.head(inputs_with(asked)), batch), config.discount**length
        scale = 1 / (1 + self.total_weight)
        return {
            "label": Loss(batch.mean((before + weight * after) / (1 + weight)), scale),
            "concept": Loss(self.concept_loss(state.logits, batch), self.total_weight * scale),
            "policy": Loss(batch.mean(imitation), config.policy_weight * scale),
        }

    @torch.no_grad()
    def _terms(self, changes: Tensor) -> Tensor:
        """(rows, groups, width): what each group's true values add to the head's first layer."""
        model = self.predictor
        weight = model.head.get_parameter("layers.0.weight").unflatten(1, changes.shape[1:])
        terms = changes.new_zeros(len(changes), model.policy_scores.out_features, len(weight))
        return terms.index_add_(1, model.group_of_unit, torch.einsum("rue,wue->ruw", changes, weight))

    @torch.no_grad()
    def _losses_after(self, inputs: Tensor, terms: Tensor, label: Tensor) -> Tensor:
        """(rows, groups), were that group asked next."""
        head = self.predictor.head
        outputs = head.after_first_layer(head.layers[0](inputs)[:, None] + terms)
        if self.label.is_real:
            return (outputs - label[:, None]).abs()
        # The odds against the class, which still tell groups apart where its probability rounds to 1.
        own = label[:, None, None].expand(-1, terms.shape[1], 1)
        return outputs.scatter(2, own, -torch.inf).logsumexp(2) - outputs.gather(2, own)[..., 0]


METHOD = IntCem
