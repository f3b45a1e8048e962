"""Scripted models that extract, for the tests of all that surrounds `extract`."""

import json
import re

import tiny

from outlines_mlx.policies.extract import ExtractionWording

# A scripted network reads all the text at each position, so the prompt is kept short.
SHORT = ExtractionWording(document="<{text}", question="?", example="[{text}={record}]")
SCHEMA = {
    "type": "object",
    "properties": {"who": {"type": "string"}, "sum": {"type": ["number", "null"]}},
    "required": ["who", "sum"],
}


def reader(replies):
    """`replies(text, prompt)` weighs the values of each key for the document `text`."""

    def weighed(prompt):
        text = prompt.rpartition("<|im_end|>")[0].rpartition("<")[2]
        return {
            json.dumps({key: value}): weight
            for key, own in replies(text, prompt).items()
            for value, weight in own.items()
        }

    return tiny.actor(tiny.replying("assistant\n", weighed))


def first_word_and_numbers(text, prompt):
    """Sure of the first word, and less so that the sum is the last number and not the first."""
    numbers = [int(each) for each in re.findall(r"\d+", text)] or [None]
    return {"who": {text.split()[0]: 1.0}, "sum": {numbers[0]: 0.45} | {numbers[-1]: 0.55}}
