"""Tiny, randomly initialized checkpoints and texts, so that no test needs the network."""

import json

import numpy as np
import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SPECIAL_TOKENS = ["<pad>", "<unk>", "<s>", "</s>"]
WORDS = ["good", "bad", *(f"w{index}" for index in range(60))]
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_tokenizer(directory):
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 3)]
    )
    names = dict(
        zip(("pad_token", "unk_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True)
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(
        directory
    )


def save_checkpoint(directory, architecture):
    """Write a model of `architecture`: gpt2, bert, vit or resnet."""
    torch.manual_seed(0)
    vocab_size = len(SPECIAL_TOKENS) + len(WORDS)
    if architecture == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=vocab_size,
            n_positions=32,
            bos_token_id=2,
            eos_token_id=3,
            initializer_range=0.2,
            **_SIZES,
        )
        model = transformers.GPT2LMHeadModel(config)
    elif architecture == "bert":
        config = transformers.BertConfig(
            vocab_size=vocab_size,
            max_position_embeddings=32,
            intermediate_size=32,
            initializer_range=0.2,
            **_SIZES,
        )
        model = transformers.BertModel(config)
    elif architecture == "vit":
        config = transformers.ViTConfig(
            image_size=16, patch_size=8, intermediate_size=32, initializer_range=0.2, **_SIZES
        )
        model = transformers.ViTModel(config)
    else:
        config = transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[32], depths=[1], layer_type="basic"
        )
        model = transformers.ResNetModel(config)
    model.save_pretrained(directory)
    if architecture in ("gpt2", "bert"):
        save_tokenizer(directory)
    else:
        settings = {"size": 16, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
        (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(directory)


def make_reviews(row_count=120, seed=0):
    """Texts of 2 to 12 words. One word is the label, and each site has its own other words."""
    rng = np.random.default_rng(seed)
    sites = np.arange(row_count) % 2
    labels = rng.integers(2, size=row_count)
    texts = [
        " ".join([WORDS[label], *rng.choice(WORDS[2 + 30 * site :][:30], rng.integers(1, 12))])
        for site, label in zip(sites, labels, strict=True)
    ]
    return pd.DataFrame({"site": np.array(["a", "b"])[sites], "review": texts, "label": labels})
