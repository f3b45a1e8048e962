"""How often `/v1/rerank` puts the right passage first.

    python benchmarks/rerank.py [--model M]

The passages are the starts of docstrings in Python's standard library, in groups on like topics,
and a group of sentences on distinct ones. Each query is ranked against its group. The queries and
those sentences are model-written.
"""

import argparse
import importlib

import httpx

import outlines_mlx
from outlines_mlx.server import Server

# For each documented object, the query that it answers. Those without one only distract.
GROUPS = [
    {
        "shutil.rmtree": "How do I remove a folder with everything in it?",
        "shutil.which": "Where is an executable installed?",
        "shutil.disk_usage": "How much free space is left?",
        "os.makedirs": "Create nested folders in one go",
        "tempfile.mkdtemp": "I need a scratch folder that only I can read",
        "glob.glob": "Find all files whose names fit a wildcard",
        "shutil.copy2": "Duplicate a file and keep its timestamps",
        "os.walk": None,
    },
    {
        "random.shuffle": "Put a deck of cards in a different order",
        "statistics.median": "What is the middle value of my numbers?",
        "heapq.nlargest": "Get the top ten scores",
        "collections.Counter": "How often does each word occur?",
        "textwrap.dedent": "Strip the indentation from a block",
        "difflib.get_close_matches": "Suggest a correction for a misspelt word",
        "functools.lru_cache": "Remember the results of a slow function",
        "bisect.insort": None,
    },
]


DISTINCT = {
    "Washington, D.C. is the capital of the United States.": "What is the capital of the USA?",
    "Capital punishment has existed in the United States for long.": "death penalty history",
    "Bananas are rich in potassium.": "Which fruit is healthy?",
    "The Amazon carries more water than any other river.": "largest river",
    "Carson City is the capital city of the American state of Nevada.": None,
    "In English, a sentence starts with a capital letter.": None,
}


def passage(name):
    module, _, member = name.rpartition(".")
    return " ".join(getattr(importlib.import_module(module), member).__doc__.split()[:35])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = outlines_mlx.load(parser.parse_args().model)
    groups = [DISTINCT, *({passage(name): query for name, query in it.items()} for it in GROUPS)]
    with Server(model, port=0, log_level="error").in_background() as url:
        for group in groups:
            ranks = []
            for index, query in enumerate(filter(None, group.values())):
                body = {"query": query, "documents": list(group)}
                reply = httpx.post(f"{url}/v1/rerank", json=body, timeout=900, trust_env=False)
                results = reply.raise_for_status().json()["results"]
                ranks.append(1 + [each["index"] for each in results].index(index))
            print(
                f"among {len(group)}, first for {ranks.count(1)} of {len(ranks)}: {ranks}",
                flush=True,
            )


if __name__ == "__main__":
    main()
