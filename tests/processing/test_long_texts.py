"""A long text is cut before it is tokenized. The tokenizer, given all of it, says what is right."""

import random

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import zoo_spark_serving as zs
from zoo_spark_serving.processing import Tokenize, text

PIECES = [
    "a",
    "film",
    "it's",
    "Naïve",
    "e\u0301",
    "東京",
    "\u3002",
    "🙂",
    "12345",
    ",",
    "...",
    "[SEP]",
    "x" * 120,
]
GAPS = [" "] * 6 + ["", "  ", "\n", " \n\t", " " * 20]
SPECIAL = ["[UNK]", "[CLS]", "[SEP]"]


def prose(seed, words):
    choose = random.Random(seed).choice
    return "".join(choose(PIECES) + choose(GAPS) for _ in range(words))


def trained(kind):
    if kind == "wordpiece":
        made, trainer = Tokenizer(models.WordPiece()), trainers.WordPieceTrainer
        made.normalizer, made.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    else:
        made, trainer = Tokenizer(models.BPE(unk_token="[UNK]")), trainers.BpeTrainer
        made.normalizer = normalizers.NFKC()
        made.pre_tokenizer = {"bytes": pre_tokenizers.ByteLevel(), "marked": pre_tokenizers.Metaspace()}.get(
            kind
        )
    made.train_from_iterator(
        [prose(0, 200)], trainer(vocab_size=80, special_tokens=SPECIAL, show_progress=False)
    )
    made.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return made


def step_and_original(kind, length, side="right"):
    original = trained(kind)
    original.enable_truncation(length, direction=side)
    return Tokenize(original, outputs=["input_ids", "token_type_ids"]), original


@pytest.mark.long
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("length", [8, 33])
@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "marked", "unsplit"])
def test_texts_and_pairs_keep_the_tokens_of_the_whole(kind, length, side):
    step, original = step_and_original(kind, length, side)
    for seed in range(12):
        first, second = prose(seed, 60), prose(seed + 100, [1, 30, 60, 90][seed % 4])
        for parts in [first], [first, second], [second, first]:
            got, expected = step(np.array([parts], object)), original.encode(*parts)
            assert got["input_ids"].tolist() == [expected.ids]
            assert got["token_type_ids"].tolist() == [expected.type_ids]


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_tokenizer_sees_little_of_ten_megabytes(side, monkeypatch):
    step, original = step_and_original("wordpiece", 128, side)
    page, seen, shortened = prose(1, 2000), [], text._TextCutter.shortened

    def recorded(*arguments):
        seen.extend(shortened(*arguments))
        return seen

    monkeypatch.setattr(text._TextCutter, "shortened", recorded)
    got = step(np.array([page * (10**7 // len(page))], object))
    assert got["input_ids"].tolist() == [original.encode(page).ids]
    assert 0 < len(seen[0]) < 20_000


@pytest.mark.parametrize(
    ("kind", "settings", "long", "message"),
    [
        ("bytes", {"max_length": 128}, "x" * 10**7, "at most 1,048,576 bytes"),
        ("unsplit", {"max_length": 128}, "a film " * 10**6, "at most 1,048,576 bytes"),
        ("bytes", {"max_length": 128}, "\ufdfa" * 10**5, "at most 1,048,576 bytes"),
        ("wordpiece", {}, "a film " * 10**6, "at most 1,048,576 bytes"),
        ("wordpiece", {"max_length": 128, "truncate": False}, "a film " * 10**6, "at most 128 tokens"),
    ],
    ids=["one word", "no splitting", "grows when normalized", "no limit", "no truncation"],
)
def test_a_huge_text_that_cannot_be_cut_costs_its_row(kind, settings, long, message):
    step = Tokenize(trained(kind), **settings)
    scorer = zs.Scorer(lambda input_ids, attention_mask: input_ids[:, 0], preprocess=step)
    result = scorer.predict(["a", long, "film"]).to_pydict()
    assert result["prediction"] == [1, None, 1]
    assert message in result["error"][1]["message"]


@pytest.mark.parametrize(
    "pair", [("a " * 250, "." * 10**6), ("🙂" * 8000,) * 2, ("€" * 2000,) * 2], ids=["one", "both", "short"]
)
def test_a_pair_whose_pieces_would_multiply_is_refused(pair):
    with pytest.raises(zs.InputError, match="can be cut between words"):
        Tokenize(trained("bytes"), 128)(np.array([pair], object))


def test_a_pair_of_long_texts_with_many_tokens_a_word_is_answered():
    step, original = step_and_original("bytes", 512)
    got = step(np.array([["東京 " * 10**4, "京東 " * 10**6]], object))
    assert got["input_ids"].tolist() == [original.encode("東京 " * 600, "京東 " * 700).ids]
