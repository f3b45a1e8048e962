"""The perplexity of each text of a data set, and of the whole."""

import sys

import outlines_mlx

model = outlines_mlx.load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")

texts = [
    "The train leaves at six in the morning.",
    "She put the kettle on and made some tea.",
    "Morning the six at in leaves train the.",
]
scored = model.score_batch(texts)
for result in sorted(scored, key=lambda result: result.perplexity):
    print(f"{result.perplexity:8.1f}  {result.text}")
print(f"corpus perplexity {outlines_mlx.perplexity(scored):.1f}")
print(f"bits per byte {outlines_mlx.bits_per_byte(scored):.2f}")
