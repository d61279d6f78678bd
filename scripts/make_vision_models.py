"""Makes the tiny random vision checkpoints, and records what transformers answers with them.

Usage: python scripts/make_vision_models.py   (needs torch, torchvision, transformers, pillow, num2words)
"""

import json
import shutil
import string
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from references import text_of
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

Json = dict[str, Any]

FIXTURES = Path(__file__).resolve().parent.parent / "integration-tests" / "fixtures"
PICTURES = FIXTURES / "pictures"
NEW_TOKENS = 8
CORPUS = "Whats in this image? Compare the two pictures, and then describe the colour of each shape."

IDEFICS_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role | capitalize }}: {% for c in m.content %}"
    "{{ '<image>' if c.type == 'image' else c.text }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Like the published ones, it writes no BOS and moves images in front of their turn's text.
LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: "
    "{% for c in m.content if c.type == 'image' %}{{ '<image>\\n' }}{% endfor %}"
    "{% for c in m.content if c.type == 'text' %}{{ c.text }}{% endfor %}{{ ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
IDEFICS_TOKENS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"] + [
    f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)
]


def write_json(path: Path, value: Json | list[Json]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")


def draw_pictures() -> None:
    random = np.random.default_rng(0)
    sizes = {
        "wide": (470, 150),
        "tall": (131, 353),
        "square": (400, 400),
        "tiny": (5, 3),
        "broad": (700, 301),
    }
    for name, size in sizes.items():
        blocks = Image.fromarray(random.integers(0, 256, (7, 9, 3), dtype=np.uint8))
        blocks.resize(size, Image.Resampling.NEAREST).save(PICTURES / f"{name}.png", optimize=True)


def save_tokenizer(folder: Path, extra: list[str], adds_bos: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="never")
    alphabet = list(string.ascii_letters + string.digits + string.punctuation + "\n")
    trainer = trainers.BpeTrainer(
        vocab_size=128,
        initial_alphabet=alphabet,
        special_tokens=["<unk>", "<s>", "</s>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS.split(), trainer)
    tokenizer.add_special_tokens(["<image>", *extra])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", settings | {"unk_token": "<unk>", "pad_token": "<unk>"})
    return tokenizer


def random_weights(folder: Path, tokenizer: Tokenizer) -> dict[str, torch.Tensor]:
    """Large enough that every layer, bias and feature position moves the logprobs."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    weights = {}
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape)
        if "embed_tokens" in name or "position_embedding" in name or "image_newline" in name:
            weights[name] = noise
        elif tensor.ndim == 1:
            weights[name] = 0.2 * noise + ("norm" in name and name.endswith("weight"))
        else:
            gain = 1.6 if any(part in name for part in ("q_proj", "k_proj", "lm_head")) else 1.0
            weights[name] = gain * noise / tensor[0].numel() ** 0.5
    # Greedy answers then hold no special token, and run to their length.
    weights["lm_head.weight"][list(tokenizer.get_added_tokens_decoder())] = 0
    return {name: tensor.bfloat16() for name, tensor in weights.items()}


def old_llava_name(name: str) -> str:
    """The name that transformers 4.39 gave a weight."""
    for new, old in [
        ("model.language_model.", "language_model.model."),
        ("lm_head.", "language_model.lm_head."),
        ("model.vision_tower.", "vision_tower.vision_model."),
        ("model.", ""),
    ]:
        if name.startswith(new):
            return old + name.removeprefix(new)
    return name


def make(name: str, config: Json, decoder: str, images: Json, processor: Json, old: bool) -> None:
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    llava = config["model_type"] == "llava_next"
    tokenizer = save_tokenizer(folder, [] if llava else IDEFICS_TOKENS, adds_bos=llava)
    text = {"model_type": decoder, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8192}
    text |= {"vocab_size": tokenizer.get_vocab_size()} | (
        {"sliding_window": None} if decoder == "mistral" else {}
    )
    image_token = {"image_token_index" if llava else "image_token_id": tokenizer.token_to_id("<image>")}
    write_json(folder / "config.json", config | image_token | {"text_config": text})
    write_json(folder / "generation_config.json", {"bos_token_id": 1, "eos_token_id": 2})

    template = LLAVA_TEMPLATE if llava else IDEFICS_TEMPLATE
    if old:
        write_json(folder / "preprocessor_config.json", images)
        write_json(folder / "chat_template.json", {"chat_template": template})
    else:
        video = {} if llava else {"video_processor": {"video_processor_type": "SmolVLMVideoProcessor"}}
        write_json(folder / "processor_config.json", processor | video | {"image_processor": images})
        (folder / "chat_template.jinja").write_text(template)
    weights = random_weights(folder, tokenizer)
    if old and llava:
        weights = {old_llava_name(key): tensor for key, tensor in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    record(name, processor)


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def image(name: str, detail: str = "auto") -> Json:
    return {"type": "image_url", "image_url": {"url": f"{name}.png", "detail": detail}}


def turn(role: str, *content: Json) -> Json:
    return {"role": role, "content": list(content)}


def conversations(llava: bool) -> list[list[Json]]:
    chats = [[turn("user", text("Whats in this image?"), image(name))] for name in ("wide", "tall", "square")]
    first = turn("user", text("Compare"), image("tall"), text(" and "), image("wide"))
    chats.append(
        [first, turn("assistant", text("Two shapes.")), turn("user", image("tall"), text("And this?"))]
    )
    # LLaVA-NeXT's processor has no setting for one tile.
    return chats if llava else [*chats, [turn("user", image("wide", "low"), text("Describe the colour."))]]


def load(name: str, **options: Any) -> tuple[Any, Any]:
    """A fixture's model and its processor."""
    folder = FIXTURES / name
    model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return model, processor


def prepare(processor: Any, messages: list[Json], details: dict[str, Json]) -> Any:
    """The model's inputs. `details` has the processor's options for the first picture's `detail`."""
    sources = [c["image_url"] for m in messages for c in m["content"] if c["type"] == "image_url"]
    plain = [
        m | {"content": [c if c["type"] == "text" else {"type": "image"} for c in m["content"]]}
        for m in messages
    ]
    return processor(
        text=processor.apply_chat_template(plain, add_generation_prompt=True),
        images=[Image.open(PICTURES / source["url"]) for source in sources] or None,
        return_tensors="pt",
        **(details.get(sources[0]["detail"], {}) if sources else {}),
    )


def record(name: str, processor_settings: Json) -> None:
    model, processor = load(name)
    # Older folders do not hold these, and today's transformers must be told.
    for key, value in processor_settings.items():
        setattr(processor, key, value)

    with (PICTURES / f"{name}.jsonl").open("w") as cases:
        for messages in conversations(model.config.model_type == "llava_next"):
            inputs = prepare(processor, messages, {"low": {"do_image_splitting": False}})
            case = {"model": name, "messages": messages, "max_tokens": NEW_TOKENS}
            print(json.dumps(case | answer(model, processor, inputs)), file=cases)


def answer(model: Any, processor: Any, inputs: Any) -> Json:
    output = model.generate(
        **inputs, max_new_tokens=NEW_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    best = torch.cat(output.logits).log_softmax(-1).topk(2)
    return {
        "prompt_tokens": inputs["input_ids"].shape[1],
        "token_ids": best.indices[:, 0].tolist(),
        "text": text_of(processor.tokenizer, best.indices[:, 0].tolist()),
        "logprobs": [round(value, 5) for value in best.values[:, 0].tolist()],
        "margins": [round(value, 5) for value in (best.values[:, 0] - best.values[:, 1]).tolist()],
    }


def tower(width: int, heads: int, layers: int, image: int, patch: int) -> Json:
    shape = {"hidden_size": width, "intermediate_size": 72, "num_attention_heads": heads}
    return shape | {"num_hidden_layers": layers, "image_size": image, "patch_size": patch}


def make_idefics() -> None:
    make(
        "tiny-idefics3",
        {"model_type": "idefics3", "vision_config": tower(48, 3, 2, 32, 4)},
        "llama",
        {"image_processor_type": "Idefics3ImageProcessor"}
        | {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}},
        {"processor_class": "Idefics3Processor", "image_seq_len": 16},
        old=True,
    )
    # As in SmolVLM 2.2B, heads are 72 wide and patches do not fill the tile.
    make(
        "tiny-smolvlm",
        {"model_type": "smolvlm", "scale_factor": 3, "vision_config": tower(72, 1, 2, 45, 7)},
        "llama",
        {"image_processor_type": "SmolVLMImageProcessor", "resample": 2, "image_mean": [0.4, 0.5, 0.6]}
        | {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 45}},
        {"processor_class": "SmolVLMProcessor", "image_seq_len": 4},
        old=False,
    )


def make_llava() -> None:
    def images(side: int) -> Json:
        sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
        return {"image_processor_type": "LlavaNextImageProcessor"} | sizes

    def processor(patch: int, clip: bool) -> Json:
        features = {"vision_feature_select_strategy": "default" if clip else "full"}
        extra = {"num_additional_image_tokens": int(clip)}
        return {"processor_class": "LlavaNextProcessor", "patch_size": patch} | features | extra

    llava = {"model_type": "llava_next"}
    clip, siglip = {"model_type": "clip_vision_model"}, {"model_type": "siglip_vision_model"}
    grids = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]]}
    # The tiles and the files of llava-v1.6-mistral-7b-hf as first published.
    config: Json = llava | {"vision_config": clip | tower(32, 2, 3, 336, 14)}
    make("tiny-llava-mistral", config, "mistral", images(336), processor(14, True), old=True)
    config = llava | grids | {"vision_config": clip | tower(48, 3, 3, 56, 8)}
    make("tiny-llava-llama", config, "llama", images(56) | grids, processor(8, True), old=False)
    config = llava | grids | {"vision_config": siglip | tower(32, 2, 3, 56, 14) | {"vision_use_head": False}}
    config |= {"vision_feature_layer": [-1, 0, 2], "vision_feature_select_strategy": "full"}
    config |= {"multimodal_projector_bias": False}
    make("tiny-llava-siglip", config, "llama", images(56) | grids, processor(14, False), old=False)


if __name__ == "__main__":
    PICTURES.mkdir(parents=True, exist_ok=True)
    draw_pictures()
    make_idefics()
    make_llava()
