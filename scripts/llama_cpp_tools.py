"""Runs llama.cpp's converter and quantizer.

PYTHONPATH must name its source and that source's `gguf-py`, as in llama-cpp-python's vendor folder.
"""

import ctypes
import json
import logging
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gguf
import llama_cpp
from conversion import ModelBase, ModelType, TextModel, get_model_architecture, get_model_class
from transformers import AutoConfig

logging.disable(logging.WARNING)


def convert(folder: Path, architecture: str, target: Path, kind: str = "MOSTLY_BF16", **options: Any) -> None:
    """The converter gets every field, since it does not know transformers' defaults."""
    file = folder / "config.json"
    given = json.loads(file.read_text())
    full = AutoConfig.from_pretrained(folder).to_dict()
    text = full.get("text_config", full) | given.get("text_config", given)
    text = {name: value for name, value in text.items() if value is not None and name != "rope_scaling"}
    config = (full | {"text_config": text} if "text_config" in full else text) | {
        "architectures": [architecture]
    }
    is_tower = options.pop("tower", False)
    role = ModelType.MMPROJ if is_tower else ModelType.TEXT
    converter = get_model_class(get_model_architecture(config, role), mmproj=is_tower)
    file.write_text(json.dumps(config))
    with (
        patch.object(ModelBase, "load_hparams", lambda *_, **__: json.loads(file.read_text())),
        # It knows a pre-tokenizer only by a published vocabulary.
        patch.object(TextModel, "get_vocab_base_pre", lambda *_: "gpt-2"),
        patch.object(converter, "no_mtp", True, create=True),
        patch.object(gguf.GGUFWriter, "write_tensors_to_file", _without_progress),
    ):
        converter(folder, gguf.LlamaFileType[kind], target, eager=True, model_name="tiny", **options).write()
    file.write_text(json.dumps(given))


_write_tensors = gguf.GGUFWriter.write_tensors_to_file


def _without_progress(writer: Any, **_: Any) -> None:
    _write_tensors(writer)


def quantize(source: Path, target: Path, recipe: str) -> None:
    """A recipe that is a type's name gives every matrix that type."""
    settings = llama_cpp.llama_model_quantize_default_params()
    if recipe in gguf.GGMLQuantizationType.__members__:
        settings.pure, settings.token_embedding_type = True, gguf.GGMLQuantizationType[recipe]
    names = (f"MOSTLY_{recipe}", f"MOSTLY_{recipe}_S")
    settings.ftype = next(
        gguf.LlamaFileType[name] for name in names if name in gguf.LlamaFileType.__members__
    )
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)) == 0
