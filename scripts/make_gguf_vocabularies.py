"""Writes two small vocabularies as GGUF, and records how llama.cpp tokenizes hard text with them.

Usage: python scripts/make_gguf_vocabularies.py   (needs gguf, sentencepiece and llama-cpp-python)
"""

import io
import json
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import sentencepiece
from references import FIXTURES, Json
from tiny_tokenizers import CORPUS
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

FOLDER = FIXTURES / "gguf-vocabularies"
PRE_TOKENIZERS = (
    "gpt-2 smollm llama-bpe dbrx glm4 qwen2 qwen35 seed-coder tekken gpt-4o kimi-k2 deepseek-v3 "
    "deepseek-coder falcon"
)
TEXTS = [
    "",
    " ",
    "Hello world, it's I'M they'RE we'll can't'",
    "  two  spaces,   three,\ttab \t mixed" + " " * 37 + "end   ",
    "lines\n\n\n  indented\r\n\r\nwindows \n \n",
    "1 22 333 4444 55555 3.14159 1,000,000 0x1F v2.0 ١٢٣ ½ ²",
    "camelCaseWord HTTPServer snake_case ALLCAPS's path/to/file.rs //\n/ x+=1; a<=b |`~^$",
    "Où est la gare ? cafe\u0301 naïve STRAßE Привет, мир! नमस्ते दुनिया مرحبا ภาษาไทย",
    "東京は晴れです。カタカナ abc漢字DEF 한국어 1つ",
    "🙂🙂 👩\u200d👩\u200d👧 \u00a0no-break\u2003em\u200bzero \x01\x7f \ufeff ▁ ▁▁x",
    "<s>first</s> <s> second<think>a <think> b</s",
    "<0x41> aaaaaaa abababa ......... -----",
]
# Where llama.cpp departs from a model's own pattern, which we follow: case, combining marks, wide spaces.
DEPARTURES = [("kimi-k2", 6), ("kimi-k2", 7), ("deepseek-coder", 9)]
TRAINING = CORPUS.splitlines() + TEXTS[:-2] * 4
SPECIAL = ["<unk>", "<s>", "</s>"]
CONTROL, ADDED = gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED


def write(file: Path, fields: Json) -> None:
    writer = gguf.GGUFWriter(file, "llama")
    for key, value in (fields | {"bos_token_id": 1, "eos_token_id": 2}).items():
        add = {str: writer.add_string, int: writer.add_uint32, list: writer.add_array}[type(value)]
        add(f"tokenizer.ggml.{key}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def byte_level() -> Json:
    """Its merges cross every border, so that any difference in where text is cut shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    tokenizer.train_from_iterator(TRAINING, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    # No merge gives the last token, so only a tokenizer that takes words whole does.
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "<think>", "Ġindented"]
    kinds = [CONTROL] * 3 + [gguf.TokenType.NORMAL] * (len(tokens) - 5) + [ADDED, gguf.TokenType.NORMAL]
    merges = [" ".join(pair) for pair in model["merges"]]
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": list(map(int, kinds)),
        "merges": merges,
    }


def sentence_piece() -> Json:
    """With Llama 2's settings, and like it one score for all runs of spaces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        character_coverage=0.99,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=["<think>"],
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    scores = {trained.id_to_piece(at): trained.get_score(at) for at in range(len(trained))}
    scores |= {"▁" * count: -1e9 for count in range(1, 17)}
    kinds = (
        [2, CONTROL, CONTROL, ADDED]
        + [gguf.TokenType.BYTE] * 256
        + [gguf.TokenType.NORMAL] * (len(scores) - 260)
    )
    return {
        "model": "llama",
        "tokens": list(scores),
        "token_type": list(map(int, kinds)),
        "scores": list(scores.values()),
    }


def tokenized(fields: Json) -> list[list[int]]:
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        write(Path(file.name), fields)
        settings = llama_cpp.llama_model_default_params()
        settings.vocab_only = True
        peer = llama_cpp._internals.LlamaModel(path_model=file.name, params=settings, verbose=False)
        return [peer.tokenize(text.encode(), add_bos=True, special=True) for text in TEXTS]


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    by_bytes, by_pieces = byte_level(), sentence_piece()
    write(FOLDER / "byte-level.gguf", by_bytes)
    write(FOLDER / "sentencepiece.gguf", by_pieces)
    ids: Json = {name: tokenized(by_bytes | {"pre": name}) for name in PRE_TOKENIZERS.split()}
    for name, text in DEPARTURES:
        ids[name][text] = None
    recorded = {"texts": TEXTS, "ids": ids | {"sentencepiece": tokenized(by_pieces)}}
    (FOLDER / "ids.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
