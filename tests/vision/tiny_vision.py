"""Random vision-language models in the folders that `load` opens, and mlx-vlm's own numbers."""

import importlib
import json
from typing import NamedTuple

import mlx.core as mx
import mlx_vlm
import numpy as np
import pytest
import tiny
from mlx.utils import tree_flatten
from PIL import Image
from transformers import AutoConfig

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}PICTURE"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Family(NamedTuple):
    picture: str  # What its template writes for one.
    tokens: dict  # Its markup, by the tokenizer's names for it.
    text: dict
    tower: dict
    images: dict  # Settings of the image processor.
    processor: dict = {}  # noqa: RUF012
    adds_bos: bool = False


def _qwen(text=None, **tower):
    names = ["vision_start", "vision_end", "image_pad", "video_pad"]
    rope = {"type": "mrope", "mrope_section": [2, 1, 1]}
    own = {"rope_scaling": rope, "linear_conv_kernel_dim": 4, "partial_rotary_factor": 1.0}
    own["rope_parameters"] = {**rope, "rope_theta": 100.0, "partial_rotary_factor": 1.0}
    return Family(
        "<|vision_start|><|image_pad|><|vision_end|>",
        {f"{name.removesuffix('_pad')}_token": f"<|{name}|>" for name in names},
        own | (text or {}),
        {"depth": 2, "num_heads": 2, **tower},
        {"patch_size": 4, "merge_size": 2, "min_pixels": 64, "max_pixels": 4096},
    )


def _gemma4(**text):
    return Family(
        "<image>",
        _GEMMA_TOKENS,
        {"model_type": "gemma4_text", "global_head_dim": 8, "sliding_window": 8}
        | {"use_double_wide_mlp": False, "final_logit_softcapping": 30.0}
        | {"tie_word_embeddings": True, "rope_parameters": _GEMMA_ROPES}
        | text,
        {"model_type": "gemma4_vision", "head_dim": 16, "num_key_value_heads": 2}
        | {"pooling_kernel_size": 2, "default_output_length": 16, "position_embedding_size": 64},
        {},
        {"image_processor": {"patch_size": 4, "max_soft_tokens": 16, "pooling_kernel_size": 2}},
    )


def _mistral(merge, **text):
    return Family(
        "[IMG]",
        {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        {"model_type": "mistral"} | text,
        {"model_type": "pixtral", "head_dim": 16, "image_size": 32},
        {"patch_size": 4, "size": {"longest_edge": 16 * merge}},
        {"patch_size": 4, "spatial_merge_size": merge},
        adds_bos=True,
    )


_TOWER = {"patch_size": 4, "hidden_size": 32, "intermediate_size": 32, "image_size": 16}
_TOWER |= {"num_hidden_layers": 2, "num_attention_heads": 2}
_DEEP = {"out_hidden_size": 32, "num_position_embeddings": 16}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_EXPERTS |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
_GEMMA_TOKENS = {"boi_token": "<boi>", "image_token": "<image>", "eoi_token": "<eoi>"}
_GEMMA_ROPES = {
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 500,
        "partial_rotary_factor": 0.5,
    },
    "sliding_attention": {"rope_type": "default", "rope_theta": 100},
}
_SQUARE = {"size": {"height": 16, "width": 16}}
_SCALED = {"rope_type": "default", "rope_theta": 100.0, "llama_4_scaling_beta": 0.5}
# A name's part after the colon tells variants of an architecture apart.
ARCHITECTURES = {
    "qwen2_vl": _qwen(embed_dim=16),
    "qwen2_5_vl": _qwen(out_hidden_size=32, window_size=16, fullatt_block_indexes=[1]),
    "qwen3_vl": _qwen(**_DEEP, deepstack_visual_indexes=[0]),
    "qwen3_vl_moe": _qwen(_EXPERTS, **_DEEP, deepstack_visual_indexes=[0]),
    "qwen3_5": _qwen(**_DEEP),
    "gemma3": Family(
        "<boi>",
        _GEMMA_TOKENS,
        tiny.ARCHITECTURES["gemma3_text"]
        | {
            "model_type": "gemma3_text",
            "rope_global_base_freq": 100.0,
            "rope_local_base_freq": 30.0,
        },
        {"model_type": "siglip_vision_model"},
        {"image_processor_type": "Gemma3ImageProcessor", **_SQUARE},
        {"image_seq_length": 16},
        adds_bos=True,
    ),
    "gemma4:large": _gemma4(
        layer_types=["sliding_attention", "full_attention"],
        use_bidirectional_attention="vision",
        num_kv_shared_layers=0,
        hidden_size_per_layer_input=0,
    ),
    "gemma4:small": _gemma4(
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=512,
    ),
    "idefics3": Family(
        "<image>",
        {"image_token": "<image>", "fake_token": "<fake_token_around_image>"}
        | {"utterance_token": "<end_of_utterance>", "global_token": "<global-img>"},
        {"model_type": "llama"},
        {},
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 16}}
        | {"max_image_size": {"longest_edge": 16}},
        {"image_seq_len": 4},
        adds_bos=True,
    ),
    "pixtral": _mistral(1),
    "mistral3": _mistral(2),
    "mistral3:scaled": _mistral(
        2,
        model_type="ministral3",
        rope_parameters=_SCALED | {"original_max_position_embeddings": 16},
    ),
    "llava": Family(
        "<image>\n",
        {"image_token": "<image>"},
        {"model_type": "llama"},
        {"model_type": "clip_vision_model"},
        {"image_processor_type": "CLIPImageProcessor", "crop_size": 16, **_SQUARE},
        {"patch_size": 4, "vision_feature_select_strategy": "default"}
        | {"num_additional_image_tokens": 1},
        adds_bos=True,
    ),
}


def save_checkpoint(folder, name):
    family, architecture = ARCHITECTURES[name], name.partition(":")[0]
    tokenizer = tiny.byte_tokenizer(TEMPLATE.replace("PICTURE", family.picture))
    tokenizer.add_tokens([*family.tokens.values(), "<s>"], special_tokens=True)
    if family.adds_bos:
        tokenizer.bos_token, tokenizer.add_bos_token = "<s>", True
    tokenizer.save_pretrained(folder)
    update(folder / "tokenizer_config.json", family.tokens)
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(it) for key, it in family.tokens.items()}
    ids["image_token_index"] = ids["image_token_id"]
    text = tiny.config(architecture, len(tokenizer), rope_theta=100.0) | family.text
    tower = {"model_type": architecture, **_TOWER, **family.tower}
    config = {**text, **ids, "model_type": architecture, "vision_config": tower}
    config |= {"audio_config": None, "vision_feature_layer": -1}
    config["text_config"] = text | {"mm_tokens_per_image": 16}
    config["vision_feature_select_strategy"] = "default" if architecture == "llava" else "full"
    update(folder / "config.json", config)
    update(folder / "preprocessor_config.json", family.images)
    if family.processor:
        update(folder / "processor_config.json", family.processor)

    module = importlib.import_module(f"mlx_vlm.models.{architecture}")
    settings = module.ModelConfig.from_dict(json.loads(json.dumps(config)))
    mlx_vlm.utils.update_module_configs(settings, module, config, ["text", "vision"])
    mx.random.seed(0)
    weights = {
        path: weight * 2.5 if weight.ndim == 2 and "embed" not in path else weight
        for path, weight in tree_flatten(module.Model(settings).parameters())
    }
    if architecture == "gemma3":  # It starts as ones, which would leave only rounding of a picture.
        weights["multi_modal_projector.mm_input_projection_weight"] = mx.random.normal((32, 32))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder


def save_again(folder):
    """Its config.json as transformers 5 writes it, without the names that only MLX knows."""
    config = json.loads((folder / "config.json").read_text())
    name, text = config["model_type"], config["text_config"]
    config = {key: it for key, it in config.items() if key not in text}
    text.pop("rope_global_base_freq", None)
    config["tie_word_embeddings"] = text["tie_word_embeddings"]
    AutoConfig.for_model("llava" if name == "pixtral" else name, **config).save_pretrained(folder)
    update(folder / "config.json", {"model_type": name})


def update(path, settings):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | settings))


def picture(seed, size=(32, 24)):
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    image.format = "PNG"
    return image


def reference_logprobs(own, parts, answer):
    """Of each token of `answer`, from one uncached pass of mlx-vlm and none of the library."""
    network, processor = own
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
    ]
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    images = [part for part in parts if not isinstance(part, str)]
    if network.config.model_type == "llava":  # Its processor refuses what `prepare_inputs` adds.
        inputs = dict(processor(images=images or None, text=text))
    else:
        inputs = mlx_vlm.prepare_inputs(processor, images, prompts=text)
    prompt = inputs.pop("input_ids")[0].tolist()
    start = [it for it in processor.tokenizer.encode("") if it != prompt[0]]
    ids = mx.array([[*start, *prompt, *answer]])
    inputs = {name: it for name, it in inputs.items() if name != "attention_mask"}
    features = network.get_input_embeddings(ids, **inputs).to_dict()
    given = {name: value for name, value in features.items() if value is not None}
    if "mm_token_type_ids" in inputs:
        given["mm_token_type_ids"] = (ids == network.config.image_token_id).astype(mx.int32)
    logits = network.language_model(ids, **given).logits[0, -len(answer) - 1 : -1]
    logits = logits.astype(mx.float32)
    return (logits - mx.logsumexp(logits, -1, True))[
        mx.arange(len(answer)), mx.array(answer)
    ].tolist()


def assert_as_mlx_vlm(own, prompt, completion, tolerance=3e-4):
    want = reference_logprobs(own, prompt, [each.id for each in completion.tokens])
    assert [it.logprob for it in completion.tokens] == pytest.approx(want, abs=tolerance)
