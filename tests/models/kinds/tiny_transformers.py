"""Tiny random Hugging Face folders."""

import json

import torch
import transformers

TEXTS = [
    "A gorgeous, witty film.",
    "Dull and far too long, " * 150,
    "",
    "Naïve café 東京 🙂",
    "42",
    "[1, 2] is not a list here",
    "it was ok",
]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "film", "it", "was", "ok", "dull", "and", ","]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def tiny_bert(folder, kind=transformers.BertModel, **settings):
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **TINY, **settings)
    kind(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    transformers.BertTokenizer.from_pretrained(folder, model_max_length=512).save_pretrained(folder)
    return str(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def configured(folder, **changes):
    edit_json(folder / "config.json", **changes)
