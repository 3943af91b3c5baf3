"""All that people have changed in a model. A revised run stores it, so that a further revision keeps it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cbm_core.storage.files import Location, check_format_version, json_digest
from cbm_core.storage.tensor_files import Tensors, load_with_metadata, save_tensors, tensors_checksum

FORMAT_VERSION = 1
FILE_NAME = "revision.safetensors"


@dataclass(frozen=True)
class Changes:
    """The changes since a model was trained. The added classes come after the trained ones."""

    is_struck: Tensor  # (outputs, concepts) whether a class, or the real label, must not read a concept
    added_concepts: Tensor  # (added classes, concepts) their rows, coded as in `Batch.concepts`
    added_features: Tensor  # (images, encoder.width) of the added classes' images
    added_label: Tensor  # (images,) each one's position among the added classes
    is_sparse: bool = False  # whether the rules are short. `is_struck` then also has the concepts that they leave out
    balance: str = ""  # the column of metadata whose groups are balanced, if any

    @classmethod
    def none(cls, is_struck: Tensor, width: int, is_sparse: bool) -> "Changes":
        """Return the changes of a model as it was trained, whose encoder gives `width` features."""
        nothing = torch.zeros(0, is_struck.shape[1]), torch.zeros(0, width), torch.zeros(0, dtype=torch.int64)
        return cls(is_struck, *nothing, is_sparse)

    @classmethod
    def read(cls, run: Location) -> "Changes":
        """Return the changes that the revised `run` has stored."""
        tensors, metadata = load_with_metadata(run / FILE_NAME)
        check_format_version(run / FILE_NAME, {"format_version": int(metadata["format_version"])}, FORMAT_VERSION)
        return cls(**tensors, is_sparse=metadata["rules"] == "sparse", balance=metadata["balance"])

    def save(self, run: Location) -> None:
        """Write the changes into the folder `run`."""
        rules = "sparse" if self.is_sparse else "dense"
        metadata = {"format_version": str(FORMAT_VERSION), "rules": rules, "balance": self.balance}
        save_tensors(run / FILE_NAME, self._tensors(), metadata)

    def digest(self) -> str:
        """Return a hash of the changes. It leaves out the images' features, whose rounding depends on the machine."""
        exact = {name: tensor for name, tensor in self._tensors().items() if name != "added_features"}
        return json_digest([tensors_checksum(exact), self.balance])

    def _tensors(self) -> Tensors:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
