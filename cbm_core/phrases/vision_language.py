"""Embeds phrases with a CLIP or SigLIP model, and scores images against them.

The model's image encoder is not run here. It runs as a frozen backbone, whose output is stored.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.errors import Damaged, UserError, short_list
from cbm_core.events import Emit, Progress
from cbm_core.models.transformers_backbone import import_transformers, silence_transformers
from cbm_core.storage.files import Location, json_digest
from cbm_core.storage.tensor_files import Tensors, load_tensors, save_tensors, tensors_checksum

FORMAT_VERSION = 1
MODEL_TYPES = ("siglip", "clip")
TEXTS_AT_ONCE = 16


class VisionLanguageModel:
    """A CLIP or SigLIP model, loaded by its `name` on the Hugging Face Hub or from the folder of that name."""

    @silence_transformers()
    def __init__(self, name: str) -> None:
        transformers = import_transformers()
        with _explaining_load_errors(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in MODEL_TYPES:
            raise UserError(
                f"{name} is a {config.model_type} model. --model takes a CLIP, or a SigLIP of a fixed size."
            )
        with _explaining_load_errors(name):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
        self.image_size: int = config.vision_config.image_size
        self.scale: float = self._model.logit_scale.exp().item()  # turns a cosine into a logit
        self._most_tokens: int = config.text_config.max_position_embeddings
        self._image_projection = getattr(self._model, "visual_projection", nn.Identity())

    def check_lengths(self, texts: Sequence[str]) -> None:
        """Raise a `UserError` if any of `texts` has more tokens than the model reads."""
        if too_long := [text for text in texts if len(self._tokenizer(text.lower()).input_ids) > self._most_tokens]:
            examples = short_list([f"{text[:40]}…" for text in too_long], 3)
            raise UserError(f"The model reads {self._most_tokens} tokens, and these phrases are longer: {examples}.")

    @torch.no_grad()
    def scores(self, features: Tensor, text_embeddings: Tensor) -> Tensor:
        """Return the logits (images, texts), from the image encoder's `features` and the result of `embed`."""
        return self.scale * F.normalize(self._image_projection(features)) @ text_embeddings.T

    @torch.no_grad()
    def embed(self, texts: Sequence[str], store: Location, emit: Emit) -> Tensor:
        """Return the embeddings (texts, width), each of length 1. Each text is computed only once for a store.

        Args:
            texts: The phrases. Upper and lower case make no difference.
            store: The folder that caches the embeddings.
            emit: Receives the progress.
        """
        path = store / "texts" / f"{json_digest([FORMAT_VERSION, self._text_encoder_checksum()])}.safetensors"
        cached = _read_cache(path)
        new_texts = [text for text in dict.fromkeys(map(str.lower, texts)) if json_digest(text) not in cached]
        for start in range(0, len(new_texts), TEXTS_AT_ONCE):
            batch = new_texts[start : start + TEXTS_AT_ONCE]
            # SigLIP was trained on lower case, padded to full length, and reads the last position.
            tokens = self._tokenizer(
                batch, padding="max_length", max_length=self._most_tokens, truncation=True, return_tensors="pt"
            )
            output = self._model.get_text_features(input_ids=tokens.input_ids)
            embeddings = F.normalize(getattr(output, "pooler_output", output))
            cached |= {json_digest(text): embedding.clone() for text, embedding in zip(batch, embeddings, strict=True)}
            emit(Progress("reading phrases", start + len(batch), len(new_texts)))
        if new_texts:
            save_tensors(path, cached, {"format_version": str(FORMAT_VERSION)})
        return torch.stack([cached[json_digest(text.lower())] for text in texts])

    def _text_encoder_checksum(self) -> str:
        """Return a checksum of the text encoder's smaller tensors, which is quick and enough to tell models apart."""
        weights = {
            name: tensor
            for name, tensor in self._model.state_dict().items()
            if name.startswith("text") and (tensor.ndim == 1 or "layers" not in name)
        }
        del weights["text_model.embeddings.token_embedding.weight"]  # up to a gigabyte
        return tensors_checksum(weights)


@contextmanager
def _explaining_load_errors(name: str) -> Iterator[None]:
    """Turn any error in loading the model `name` into a `UserError`."""
    try:
        yield
    except Exception as error:  # the hubs' clients raise a dozen unrelated types
        raise UserError(f"Could not load {name}: {error}\nCheck the network, or give --model a folder.") from None


def _read_cache(path: Location) -> Tensors:
    """Return the embeddings that are stored at `path`, or none if the file is missing or damaged."""
    try:
        return load_tensors(path) if path.is_file() else {}
    except Damaged:
        return {}
