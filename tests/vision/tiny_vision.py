"""Random vision-language models in the folders that `load` opens, and mlx-vlm's own numbers."""

import importlib
import json

import mlx.core as mx
import mlx_vlm
import numpy as np
import tiny
from mlx.utils import tree_flatten
from PIL import Image

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MARKUP = ["vision_start", "vision_end", "image_pad", "video_pad"]
_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 32, "intermediate_size": 32}
_DEEP_TOWER = _TOWER | {"out_hidden_size": 32, "num_position_embeddings": 16}
_ROPE = {"type": "mrope", "mrope_section": [2, 1, 1]}
ARCHITECTURES = {
    "qwen2_vl": _TOWER | {"embed_dim": 16},
    "qwen3_vl": _DEEP_TOWER | {"deepstack_visual_indexes": [0]},
    "qwen3_5": _DEEP_TOWER,
}


def save_checkpoint(folder, architecture):
    tokenizer = tiny.byte_tokenizer(TEMPLATE)
    tokenizer.add_tokens([f"<|{name}|>" for name in _MARKUP], special_tokens=True)
    tokenizer.save_pretrained(folder)
    ids = {
        f"{name.removesuffix('_pad')}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>")
        for name in _MARKUP
    }
    rope = {**_ROPE, "rope_theta": 100.0, "partial_rotary_factor": 1.0}
    text = tiny.config(architecture, len(tokenizer), rope_theta=100.0, rope_scaling=_ROPE)
    text |= {"rope_parameters": rope, "linear_conv_kernel_dim": 4}
    tower = {"model_type": architecture, **ARCHITECTURES[architecture]}
    config = {**text, **ids, "text_config": text, "vision_config": tower}
    (folder / "config.json").write_text(json.dumps(config))
    sizes = {"patch_size": 4, "merge_size": 2, "min_pixels": 64, "max_pixels": 4096}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))

    module = importlib.import_module(f"mlx_vlm.models.{architecture}")
    settings = module.ModelConfig.from_dict(json.loads(json.dumps(config)))
    mlx_vlm.utils.update_module_configs(settings, module, config, ["text", "vision"])
    mx.random.seed(0)
    weights = {
        path: weight * 2.5 if weight.ndim == 2 and "embed" not in path else weight
        for path, weight in tree_flatten(module.Model(settings).parameters())
    }
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder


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
    inputs = mlx_vlm.prepare_inputs(processor, images, prompts=text)
    ids = mx.concatenate([inputs.pop("input_ids"), mx.array([answer])], axis=1)
    inputs = {name: it for name, it in inputs.items() if name != "attention_mask"}
    features = network.get_input_embeddings(ids, **inputs).to_dict()
    given = {name: value for name, value in features.items() if value is not None}
    logits = network.language_model(ids, **given).logits[0, -len(answer) - 1 : -1]
    logits = logits.astype(mx.float32)
    return (logits - mx.logsumexp(logits, -1, True))[
        mx.arange(len(answer)), mx.array(answer)
    ].tolist()
