"""Tiny vision-language models with random weights, saved in the format of the Hugging Face hub."""

import string

import torch

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def save_vision_language_model(kind, folder):
    """Save a model of this `kind`, "siglip" or "clip", to `folder`, and return that. Each letter is a token."""
    import tokenizers
    import transformers

    words = {word: n for n, word in enumerate(["<pad>", "<unk>", "<s>", "</s>", *string.ascii_lowercase, " "])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, [], unk_token="<unk>"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 3)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    text = {**TINY, **ids, "vocab_size": len(words), "max_position_embeddings": 24}
    name = {"siglip": "Siglip", "clip": "CLIP"}[kind]
    config = getattr(transformers, f"{name}Config")(
        text_config=text, vision_config={**TINY, "image_size": 16, "patch_size": 8}
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    model.logit_scale.data.fill_(4.6)
    model.save_pretrained(folder)
    sizes = {"size": {"height": 16, "width": 16}, "do_center_crop": False}
    getattr(transformers, f"{name}ImageProcessor")(**sizes).save_pretrained(folder)
    return folder
