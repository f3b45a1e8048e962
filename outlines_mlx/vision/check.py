"""Whether a model reads a picture here as it does in mlx-vlm's own generation loop.

An architecture may treat a picture's tokens in any way, and raises nothing if they are fed in
another. So each model is tried once, on a small picture.
"""

import dataclasses
import math
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm.generate import generate_step
from mlx_vlm.utils import prepare_inputs
from PIL import Image

from ..engine import device
from ..engine.costs import PassCosts
from ..engine.engine import Engine
from ..engine.protocol import ForwardRequest, LogitsQuery, Policy
from ..engine.scheduler import Scheduler
from ..engine.selfcheck import logit_error
from .network import VisionNetwork
from .patches import Patch, Vision

# A strip, as processors that cut pictures into tiles make the fewest of that.
_SIZE = (224, 56)
_BEFORE, _AFTER, _ANSWER = "Look here:\n", "\nWhat is that?", " A strip of many colours."
_ANSWER_TOKENS = 3
_COMPARED_LOGITS = 256
# Rounding adds up over a picture, which has far more tokens than the self-check feeds.
_TIMES_TOLERANCE = 2
# The tests hold it with real weights, and it enlarges even the test picture to several tiles.
_VERIFIED_TYPE = "idefics3"


def find_fault(
    model: Any, processor: Any, tokenizer: Any, vision: Vision, placeholder: str
) -> str | None:
    if model.config.model_type == _VERIFIED_TYPE:
        return None
    try:
        return _compare(model, processor, tokenizer, vision, placeholder)
    except Exception as error:  # An architecture can raise anything.
        if isinstance(error, RuntimeError) or device.is_out_of_memory(error):
            raise  # The device's errors say nothing about the model, so it is tried again.
        return str(error) or repr(error)


def _compare(
    model: Any, processor: Any, tokenizer: Any, vision: Vision, placeholder: str
) -> str | None:
    colours = np.random.default_rng(0).integers(256, size=(2, 8, 3), dtype=np.uint8)
    image = Image.fromarray(colours).resize(_SIZE)
    processed = vision.process(image, placeholder)
    processed.encode()
    before = _BEFORE + vision.lead
    inputs = prepare_inputs(processor, [image], prompts=before + placeholder + _AFTER)
    tokens = inputs["input_ids"][0].tolist()
    ours = tokenizer.encode(before + processed.text + _AFTER, add_special_tokens=False)
    if tokens not in (ours, [tokenizer.bos_token_id, *ours]):
        return "its processor puts a picture's tokens elsewhere than in the placeholder's place"

    answer = tokenizer.encode(_ANSWER, add_special_tokens=False)[:_ANSWER_TOKENS]
    size = tokenizer.backend_tokenizer.get_vocab_size()
    engine = Engine(VisionNetwork(model, vision), size, None)
    width = engine.profile.logit_width
    compared = list(range(0, width, math.ceil(width / _COMPARED_LOGITS)))
    got = _engine_logits(engine, vision.patched(tokens, [processed]), answer, compared)
    want = _own_logits(model, inputs, answer)[:, mx.array(compared)]
    error = logit_error(got, want)
    if error <= _TIMES_TOLERANCE * engine.profile.tolerance:
        return None
    return f"on a test picture, its logits are {error:.2g} standard deviations off mlx-vlm's own"


def _engine_logits(
    engine: Engine, prompt: list[int], answer: list[int], compared: list[int]
) -> mx.array:
    """Beside a longer row, with a pass that ends inside the picture, and `answer` as a branch."""
    places = [place for place, token in enumerate(prompt) if isinstance(token, Patch)]
    engine.limits = dataclasses.replace(
        engine.limits,
        tokens=places[len(places) * 2 // 3],
        positions=4 * len(prompt),
        costs=PassCosts.pinned(len(prompt)),
    )

    def scoring(tokens: list[int]) -> Policy[list[list[float]]]:
        branches = [tuple(answer[:length]) for length in range(len(answer) + 1)]
        queries = [LogitsQuery(len(tokens) + len(branch), branch, compared) for branch in branches]
        results = yield ForwardRequest(tokens, queries)
        return [[result.logits[token] for token in compared] for result in results]

    scheduler = Scheduler(engine)
    scheduler.is_batch = True
    scheduler.add(lambda _: scoring(answer + prompt))
    job = scheduler.add(lambda _: scoring(prompt))
    while len(scheduler):
        scheduler.step()
    if job.error:
        raise job.error
    return mx.array(job.result)


def _own_logits(model: Any, inputs: dict[str, Any], answer: list[int]) -> mx.array:
    """After the prompt, and after each token of `answer`."""
    rows: list[mx.array] = []

    def keep(_: mx.array, logits: mx.array) -> mx.array:
        rows.append(logits)
        return logits

    forced = iter([*answer, answer[0]])
    given = {"pixel_values": None, **inputs}
    given["mask"] = given.pop("attention_mask", None)
    steps = generate_step(
        model=model,
        max_tokens=len(answer),
        sampler=lambda _: mx.array([next(forced)]),
        logits_processors=[keep],
        **given,
    )
    list(steps)
    return mx.concatenate(rows).astype(mx.float32)
