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
WIDEST_ONE_HOT = 1024  # for a wider encoding, looking up a few weights is faster than multiplying by them all


class PrivilegedVector(nn.Module):
    """A module that encodes each row's privileged information as a vector a, when it is called with a batch.

    Each column is one-hot, or all zeros where its value is missing. Any random part follows the columns.

    Args:
        columns: The data's privileged columns, `schema.privileged`.
        random_size: The length of a fixed random vector to append for each annotation row, as in TRAM++.

    Attributes:
        width: The length of a.
        known_width: The length of a without its random part.
    """

    starts: Tensor  # (p,) where each column's one-hot encoding starts
    keys: Tensor  # (3, random_size) the keys of the hash in `random_part`

    def __init__(self, columns: Sequence[Privileged], random_size: int = 0) -> None:
        super().__init__()
        self.columns = columns
        *starts, self.known_width = [0, *accumulate(column.width for column in columns)]
        self.width = self.known_width + random_size
        self.register_buffer("starts", torch.tensor(starts), persistent=False)
        self.register_buffer("keys", torch.randint(PRIME, (3, random_size)), persistent=random_size > 0)

    def one_hot(self, codes: Tensor) -> Tensor:
        """Return the (R, known_width) one-hot encoding of (R, p) `codes`, which are as in `Batch.privileged`."""
        encoded = torch.zeros(len(codes), self.known_width, device=codes.device)
        return encoded.scatter_(1, codes.clamp(min=0) + self.starts, (codes >= 0).float())

    def random_part(self, rows: Tensor) -> Tensor:
        """Return (R, random_size) standard normal numbers that are fixed for each of the row positions `rows`.

        They come from a hash of the position, since a table of them could take gigabytes.
        """
        state = rows[:, None]
        for key in self.keys:
            state = (state + key).remainder(PRIME).square().remainder(PRIME)
        return torch.special.ndtri((state.double() + 0.5) / PRIME).float()  # type: ignore[no-any-return]

    def forward(self, batch: Batch) -> Tensor:
        """Encode the privileged information of a batch.

        Args:
            batch: The batch, with R annotation rows.

        Returns:
            An (R, width) tensor of floats.
        """
        known = self.one_hot(batch.privileged)
        return known if self.width == self.known_width else torch.cat([known, self.random_part(batch.row)], 1)

    def apply_layers(self, layers: nn.Linear | nn.Sequential, batch: Batch) -> Tensor:
        """Return `layers(self(batch))`, but faster if a column has thousands of values, such as annotators' names.

        Args:
            layers: A linear layer with `width` inputs, or a sequence of layers that starts with one.
            batch: The batch, with R annotation rows.

        Returns:
            The output of `layers` for each row.
        """
        if self.known_width <= WIDEST_ONE_HOT:
            return layers(self(batch))  # type: ignore[no-any-return]
        first, *rest = layers if isinstance(layers, nn.Sequential) else [layers]
        assert isinstance(first, nn.Linear)
        codes = batch.privileged
        random = torch.arange(self.known_width, self.width, device=codes.device)
        # One look-up for both parts, since the gradient of each look-up is as large as the whole weight matrix.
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
    """TRAM's tower: a small network that predicts the label from the features φ and the privileged information a.

    h₁ = ReLU(W₁ a), h₂ = ReLU(W₂ [φ, h₁]), and the output is W₃ [φ, h₂]. Without the skip connection it is W₃ h₂.

    Args:
        feature_width: The length of φ.
        schema: The data's schema.
        config: The width of the layers, and whether there is a skip connection.
        random_size: The length of the fixed random vector that is appended to a.
        head: Builds the output layer W₃ from its number of inputs and the label.
    """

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
        """Return an output for each annotation row of `batch`, given the (B, width) `features` of its images."""
        return self.of_rows(batch.per_row(features), batch)

    def of_rows(self, features: Tensor, batch: Batch) -> Tensor:
        """Return an output for each annotation row of `batch`, given (R, width) `features`, one for each row."""
        hidden = self.vector.apply_layers(self.first, batch).relu()
        hidden = self.second(torch.cat([features, hidden], 1)).relu()
        output: Tensor = self.head(torch.cat([features, hidden], 1) if self.skip else hidden)
        return output

    def for_all_pairs(self, features: Tensor, vectors: Tensor) -> Tensor:
        """Return (B, N, ...) outputs for every pair of an image's `features`, (B, width), and one of N `vectors` a.

        The large matrix products with φ are computed once for each image, and not once for each pair.
        """
        assert isinstance(self.head, LabelHead)
        width = features.shape[1]
        last = self.head.layers[0]
        assert isinstance(last, nn.Linear)
        from_image = F.linear(features, self.second.weight[:, :width], self.second.bias)
        hidden = (from_image[:, None] + F.linear(self.first(vectors).relu(), self.second.weight[:, width:])).relu()
        output = F.linear(hidden, last.weight[:, -hidden.shape[2] :], last.bias)
        if self.skip:
            output = output + F.linear(features, last.weight[:, :width])[:, None]
        return self.head.in_label_units(output)


def side_network(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """Build an MLP with one hidden ReLU layer.

    Args:
        inputs: The number of inputs.
        width: The width of the hidden layer.
        outputs: The number of outputs.
    """
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))
