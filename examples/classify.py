"""Classify reviews, and abstain when the model is unsure."""

import sys

import outlines_mlx

model = outlines_mlx.load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")

reviews = [
    "Wonderful food and lovely staff.",
    "The soup was cold and the waiter rude.",
    "We had lunch there on Tuesday.",
]
prompts = [
    [
        {"role": "user", "content": f"Is this review positive or negative? {review}"},
        {"role": "assistant", "content": "The review is"},
    ]
    for review in reviews
]
for review, ranking in zip(
    reviews, model.rank_batch(prompts, [" positive", " negative"], end=False), strict=True
):
    best = ranking.best
    label = best.value.strip() if best.probability >= 0.8 else "(unsure)"
    print(f"{label:9} {best.probability:4.0%}  {review}")
