"""The five likeliest strings of a regex."""

import sys

import outlines

import outlines_mlx

model = outlines_mlx.load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")

year = outlines.generate.regex(model, r"The war ended in \d{4}\.")
ranking = year.rank("When did the Second World War end?", k=5, budget=150)
for candidate in ranking:
    print(f"{candidate.logprob:7.2f}  {candidate.text}")
print("The order is proven." if ranking.exact else "The search ran out of budget.")
