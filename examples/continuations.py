"""Rank the continuations of a prefix."""

import sys

import outlines_mlx

model = outlines_mlx.load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")

ranking = model.rank("I love", [" ice cream", " pizza", " coding"], chat=False)
for candidate in ranking:
    print(
        f"I love{candidate.text:11} {candidate.probability:4.0%}  log-prob {candidate.logprob:.2f}"
    )
print(f"These hold {ranking.coverage:.2%} of what the model would say.")
