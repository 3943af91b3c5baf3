"""The text half of a CLIP or SigLIP model. Its image half runs as a backbone, whose output is stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.errors import Damaged, UserError, some
from cbm_core.events import Emit, Progress
from cbm_core.models.transformers_backbone import library, quietly
from cbm_core.storage.files import Location, digest
from cbm_core.storage.tensor_files import Tensors, load_tensors, save_tensors, tensors_checksum

FORMAT_VERSION = 1
KINDS = ("siglip", "clip")
TEXTS_AT_ONCE = 16


class VisionLanguageModel:
    @quietly()
    def __init__(self, name: str) -> None:
        transformers = library()
        with _loading(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in KINDS:
            raise UserError(
                f"{name} is a {config.model_type} model. --model takes a CLIP, or a SigLIP of a fixed size."
            )
        with _loading(name):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
        self.image_size: int = config.vision_config.image_size
        self.scale: float = self._model.logit_scale.exp().item()  # from a cosine to a logit
        self._length: int = config.text_config.max_position_embeddings
        self._projection = getattr(self._model, "visual_projection", nn.Identity())

    def check_lengths(self, texts: Sequence[str]) -> None:
        if long := [f"{text[:40]}…" for text in texts if len(self._tokenizer(text.lower()).input_ids) > self._length]:
            raise UserError(f"The model reads {self._length} tokens, and these phrases are longer: {some(long, 3)}.")

    @torch.no_grad()
    def scores(self, features: Tensor, texts: Tensor) -> Tensor:
        """(images, texts) logits, from the backbone's output and from `embed`'s."""
        return self.scale * F.normalize(self._projection(features)) @ texts.T

    @torch.no_grad()
    def embed(self, texts: Sequence[str], store: Location, emit: Emit) -> Tensor:
        """Each text is embedded once, and kept in the store."""
        weights = {name: own for name, own in self._model.state_dict().items() if name.startswith("text")}
        smaller = {name: own for name, own in weights.items() if own.ndim == 1 or "layers" not in name}
        smaller.pop("text_model.embeddings.token_embedding.weight")  # up to a gigabyte, and the rest tells models apart
        path = store / "texts" / f"{digest([FORMAT_VERSION, tensors_checksum(smaller)])}.safetensors"
        known = _stored(path)
        new = [text for text in dict.fromkeys(map(str.lower, texts)) if digest(text) not in known]
        for start in range(0, len(new), TEXTS_AT_ONCE):
            part = new[start : start + TEXTS_AT_ONCE]
            # SigLIP was trained on lower case, padded to full length, and reads the last position.
            tokens = self._tokenizer(
                part, padding="max_length", max_length=self._length, truncation=True, return_tensors="pt"
            )
            output = self._model.get_text_features(input_ids=tokens.input_ids)
            rows = F.normalize(getattr(output, "pooler_output", output))
            known |= {digest(text): row.clone() for text, row in zip(part, rows, strict=True)}
            emit(Progress("reading phrases", start + len(part), len(new)))
        if new:
            save_tensors(path, known, {"format_version": str(FORMAT_VERSION)})
        return torch.stack([known[digest(text.lower())] for text in texts])


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hubs' clients raise a dozen unrelated types
        raise UserError(f"Could not load {name}: {error}\nCheck the network, or give --model a folder.") from None


def _stored(path: Location) -> Tensors:
    try:
        return load_tensors(path) if path.is_file() else {}
    except Damaged:  # they are embedded again
        return {}
