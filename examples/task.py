"""A new kind of task, in one file.

python examples/task.py [MODEL]
outlines-mlx run examples/task.py:Sentiment --input reviews.csv --output sentiments.jsonl
"""

import sys

import outlines_mlx
from outlines_mlx.running import run
from outlines_mlx.tasks import Rank

PROMPT = "Review: {text}\nIs this review positive or negative?"
BEGUN = "This review is"


class Sentiment(Rank):
    """Writes the prompt for each text, and begins the answer."""

    def __init__(self, model):
        super().__init__(model, [" positive", " negative"], end=False)

    @property
    def settings(self):
        return super().settings | {"wording": [PROMPT, BEGUN]}

    def encode(self, text):
        asked = {"role": "user", "content": PROMPT.format(text=text)}
        return super().encode([asked, {"role": "assistant", "content": BEGUN}])


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    reviews = ["I loved every minute of it.", "The soup was cold and the waiter rude."]
    for ranking in run(Sentiment(outlines_mlx.load(name)), reviews):
        print(ranking)
