"""Real models' shapes with random weights, which cost as much to run and need no download."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import datasets

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
TEXTS = datasets.texts(64, np.random.default_rng(1))


def resnet() -> torch.nn.Module:
    from torchvision.models import resnet50

    torch.manual_seed(0)
    return resnet50().eval()


def text_model(folder: Path, kind: str, **settings: Any) -> str:
    """Saves a ``transformers`` model of this class, with a tokenizer that knows the benchmarks' words."""
    import transformers

    words = {word.lower() for text in datasets.texts(5000, np.random.default_rng(0)) for word in text.split()}
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)]
    torch.manual_seed(0)
    model = getattr(transformers, kind)
    model(model.config_class(vocab_size=len(vocabulary), pad_token_id=0, **settings)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    names = ["input_ids", "attention_mask"]
    tokenizer = transformers.BertTokenizer.from_pretrained(
        folder, model_max_length=256, model_input_names=names
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def minilm(folder: Path) -> str:
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(text_model(folder / "encoder", "BertModel", **MINILM), device="cpu").save(
        str(folder / "minilm")
    )
    return str(folder / "minilm")
