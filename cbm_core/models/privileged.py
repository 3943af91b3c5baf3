"""The layers that read privileged information."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.config import MethodConfig
from cbm_core.models.heads import LabelHead
from cbm_core.schema import Label, Privileged, Schema

PRIME = 2**31 - 1  # products of two numbers below it fit an int64
WIDEST_ONE_HOT = 1024  # beyond it, looking up a few weights is faster than multiplying them all


class PrivilegedVector(nn.Module):
    """`a`: each column one-hot, and all zeros where its value is unknown; then any random part."""

    starts: Tensor
    keys: Tensor

    def __init__(self, columns: Sequence[Privileged], random_size: int = 0) -> None:
        super().__init__()
        self.columns = columns
        *starts, self.known_width = [0, *accumulate(column.width for column in columns)]
        self.width = self.known_width + random_size
        self.register_buffer("starts", torch.tensor(starts), persistent=False)
        self.register_buffer("keys", torch.randint(PRIME, (3, random_size)), persistent=random_size > 0)

    def one_hot(self, codes: Tensor) -> Tensor:
        encoded = torch.zeros(len(codes), self.known_width, device=codes.device)
        return encoded.scatter_(1, codes.clamp(min=0) + self.starts, (codes >= 0).float())

    def random_part(self, rows: Tensor) -> Tensor:
        """Standard normal, and fixed for each annotation row. A hash, since a table could take gigabytes."""
        state = rows[:, None]
        for key in self.keys:
            state = (state + key).remainder(PRIME).square().remainder(PRIME)
        return torch.special.ndtri((state.double() + 0.5) / PRIME).float()  # type: ignore[no-any-return]

    def forward(self, batch: Batch) -> Tensor:
        known = self.one_hot(batch.privileged)
        return known if self.width == self.known_width else torch.cat([known, self.random_part(batch.row)], 1)

    def through(self, layers: nn.Linear | nn.Sequential, batch: Batch) -> Tensor:
        """`layers(a)`, whose first is linear."""
        if self.known_width <= WIDEST_ONE_HOT:
            return layers(self(batch))  # type: ignore[no-any-return]
        first, *rest = layers if isinstance(layers, nn.Sequential) else [layers]
        assert isinstance(first, nn.Linear)
        codes = batch.privileged
        random = torch.arange(self.known_width, self.width, device=codes.device)
        # In one look-up, since each has a gradient as large as the whole weight.
        weights = first.weight.index_select(1, torch.cat([(codes.clamp(min=0) + self.starts).flatten(), random]))
        known, of_random = weights.split([codes.numel(), len(random)], 1)
        output: Tensor = (known.unflatten(1, codes.shape) * (codes >= 0)).sum(2).T + first.bias
        if len(random):
            output = output + F.linear(self.random_part(batch.row), of_random)
        for layer in rest:
            output = layer(output)
        return output


class TowerConfig(MethodConfig):
    """The keys of every method that has a tower."""

    tower_width: PositiveInt = Field(
        default=64, description="The width of the tower's layers, which read the privileged information a."
    )
    tower_skip: bool = Field(
        default=True,
        description="Let the tower's output layer read the image's features φ, as well as the last hidden layer h₂.",
    )


class Tower(nn.Module):
    """h1 = ReLU(W1 a), h2 = ReLU(W2 [φ, h1]), output = W3 [φ, h2], or W3 h2 without the skip."""

    def __init__(
        self,
        feature_width: int,
        schema: Schema,
        config: TowerConfig,
        random_size: int = 0,
        head: Callable[[int, Label], nn.Module] = LabelHead,
    ) -> None:
        super().__init__()
        self.skip = config.tower_skip
        self.vector = PrivilegedVector(schema.privileged, random_size)
        self.first = nn.Linear(self.vector.width, config.tower_width)
        self.second = nn.Linear(feature_width + config.tower_width, config.tower_width)
        self.head = head(config.tower_width + (feature_width if self.skip else 0), schema.label)

    def forward(self, features: Tensor, batch: Batch) -> Tensor:
        """An output for each annotation row, from its image's features and its own privileged information."""
        return self.of_rows(batch.per_row(features), batch)

    def of_rows(self, features: Tensor, batch: Batch) -> Tensor:
        hidden = self.vector.through(self.first, batch).relu()
        hidden = self.second(torch.cat([features, hidden], 1)).relu()
        output: Tensor = self.head(torch.cat([features, hidden], 1) if self.skip else hidden)
        return output

    def for_all_pairs(self, features: Tensor, vectors: Tensor) -> Tensor:
        """(B, N, ...) outputs for B images and N vectors. The wide products with φ are taken once per image."""
        assert isinstance(self.head, LabelHead)
        width, last = features.shape[1], self.head.layers[0]
        assert isinstance(last, nn.Linear)
        from_image = F.linear(features, self.second.weight[:, :width], self.second.bias)
        hidden = (from_image[:, None] + F.linear(self.first(vectors).relu(), self.second.weight[:, width:])).relu()
        output = F.linear(hidden, last.weight[:, -hidden.shape[2] :], last.bias)
        if self.skip:
            output = output + F.linear(features, last.weight[:, :width])[:, None]
        return self.head.in_label_units(output)


def side_network(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))
