"""Writes tiny embedding models and rerankers, with sentence-transformers' results for them and real ones.

Needs torch and sentence-transformers. Name some models to record only those.
"""

import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from make_tiny_models import quietly
from make_vision_models import write_json
from references import FIXTURES, Json, write
from safetensors.torch import save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from tiny_tokenizers import CORPUS, VOCABULARY, write_byte_level
from tokenizers import Tokenizer, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

FOLDER = FIXTURES / "retrieval"
QUERY = "How many ships did the keeper count?"
# The last is longer than every model's limit, and than a step.
TEXTS = [
    "Hello",
    "The keeper counted 17 ships in the night, and wrote their names in a green book.",
    "  Où est la gare ? 東京 🙂\n",
    "A title [SEP] and <pad> <|im_start|> its ABSTRACT",
    CORPUS[:420],
    CORPUS * 3,
]
REAL = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 200,
    "pad_token_id": 1,
}
BERT = SIZES | {"model_type": "bert"}
ROBERTA = SIZES | {"model_type": "xlm-roberta", "type_vocab_size": 1}
MPNET = SIZES | {"model_type": "mpnet"}
MODERN = SIZES | {
    "model_type": "modernbert",
    "num_hidden_layers": 3,
    "max_position_embeddings": 1100,
    "local_attention": 24,
    "global_attn_every_n_layers": 2,
    "global_rope_theta": 5000.0,
    "local_rope_theta": 100.0,
}
QWEN = SIZES | {
    "model_type": "qwen3",
    "head_dim": 16,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1100,
}
PROMPTS = {"prompts": {"query": "Find the answer to: ", "document": ""}}


@dataclass
class Tiny:
    config: Json
    # Without it, the model is a reranker.
    pooling: Json | None = None
    modules: list[str] = field(default_factory=list)
    settings: Json = field(default_factory=dict)
    limit: int | None = None


MODELS = {
    "bert": Tiny(
        BERT,
        {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True, "include_prompt": False},
        ["Dense", "Normalize"],
        PROMPTS | {"default_prompt_name": "query"},
        limit=150,
    ),
    "xlm-roberta": Tiny(
        ROBERTA, {"pooling_mode": ["weightedmean", "cls", "mean_sqrt_len_tokens"]}, limit=198
    ),
    "mpnet": Tiny(MPNET, {"pooling_mode_mean_tokens": True}, ["Normalize"], limit=198),
    "modernbert": Tiny(MODERN, {"pooling_mode": "mean"}),
    "qwen3": Tiny(QWEN, {"pooling_mode_lasttoken": True}, ["Normalize"], PROMPTS),
    "bert-reranker": Tiny(BERT),
    "xlm-roberta-reranker": Tiny(ROBERTA, limit=198),
    "mpnet-reranker": Tiny(MPNET, limit=198),
    "modernbert-reranker": Tiny(
        MODERN
        | {"classifier_pooling": "mean", "max_position_embeddings": 300}
        | dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
    ),
}


def write_tokenizer(folder: Path, tiny: Tiny) -> None:
    write_byte_level(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    kind, first, last = tiny.config["model_type"], "<|endoftext|>", "<|im_end|>"
    segment = int(kind == "bert")
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {first}" if kind == "qwen3" else f"{first} $A {last}",
        pair=f"{first} $A {last} $B:{segment} {last}:{segment}",
        special_tokens=[(first, 0), (last, 2)],
    )
    # As in published files, these are left over from whoever saved them.
    tokenizer.enable_truncation(20)
    tokenizer.enable_padding(length=20)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * segment
    config: Json = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": names}
    config |= {"pad_token": "<|im_start|>", "eos_token": last}
    if tiny.limit and tiny.pooling is None:
        config["model_max_length"] = tiny.limit
    write_json(folder / "tokenizer_config.json", config)


def write_modules(folder: Path, tiny: Tiny, pooling: Json) -> None:
    kinds = ["Transformer", "Pooling", *tiny.modules]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(zip(paths, kinds, strict=True))
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 48} | pooling)
    if tiny.settings:
        write_json(folder / "config_sentence_transformers.json", tiny.settings)
    if tiny.limit:
        write_json(
            folder / "sentence_bert_config.json", {"max_seq_length": tiny.limit, "do_lower_case": True}
        )
    if "Dense" in kinds:
        dense = {"in_features": 96, "out_features": 20, "bias": True}
        write_json(
            folder / "2_Dense/config.json",
            dense | {"activation_function": "torch.nn.modules.activation.Tanh"},
        )
        weights = {"linear.weight": torch.randn(20, 96) / 12, "linear.bias": torch.randn(20) / 10}
        save_file(weights, folder / "2_Dense/model.safetensors")


def save(folder: Path, tiny: Tiny) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    config = tiny.config | ({} if tiny.pooling else {"id2label": {"0": "LABEL_0"}})
    write_json(folder / "config.json", config)
    auto = AutoModel if tiny.pooling else AutoModelForSequenceClassification
    model = auto.from_config(AutoConfig.from_pretrained(folder))
    for name, weight in model.named_parameters():
        if name.endswith(".bias"):
            weight.normal_(0.0, 0.1)
        elif "norm" in name.lower():
            weight.normal_(1.0, 0.3)
        else:
            weight.normal_(0.0, 1.0 if "relative_attention_bias" in name else weight.shape[-1] ** -0.5)
    model.half().save_pretrained(folder)
    write_json(folder / "config.json", config | {"architectures": [type(model).__name__]})
    write_tokenizer(folder, tiny)
    if tiny.pooling:
        write_modules(folder, tiny, tiny.pooling)


def rounded(values: Any) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


def record(name: str, source: str, reranks: bool) -> list[Json]:
    options = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
    case = {"model": name, "texts": TEXTS}
    if reranks:
        scores = CrossEncoder(source, **options).predict(
            [(QUERY, text) for text in TEXTS], activation_fn=torch.nn.Sigmoid()
        )
        return [case | {"query": QUERY, "scores": rounded(scores)}]
    model = SentenceTransformer(source, **options)
    names = [None] + [name for name in model.prompts if any(model.prompts.values())]
    return [
        case | {"prompt_name": name, "vectors": list(map(rounded, model.encode(TEXTS, prompt_name=name)))}
        for name in names
    ]


if __name__ == "__main__":
    quietly()
    for chosen in sys.argv[1:] or [*MODELS, *REAL]:
        if chosen in MODELS:
            save(FOLDER / chosen, MODELS[chosen])
            cases = record(f"retrieval/{chosen}", str(FOLDER / chosen), MODELS[chosen].pooling is None)
            write(FOLDER / chosen / "reference.jsonl", cases)
        else:
            write(FOLDER / f"{chosen.split('/')[1]}.jsonl", record(chosen, chosen, "cross-encoder" in chosen))
