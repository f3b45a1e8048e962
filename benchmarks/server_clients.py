"""Run heavy clients against the server, and compare what they report with the library.

The clients live in a virtual environment of their own:

    python -m venv VENV && VENV/bin/pip install "lm-eval[api]" eli5 llm openai
    python benchmarks/server_clients.py --clients VENV

Without --model it uses two tiny networks, one of whose tokenizers has a BOS.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import outlines_mlx
from outlines_mlx.server import Server

ROOT = Path(__file__).parents[1]
TOLERANCE = 2e-3
ROWS = [
    {"question": "The colour of the sky is", "options": ["blue", "a loud green", "日本"]},
    {"question": "The quick brown fox jumps over the", "options": ["lazy dog", "moon", "1999"]},
    {"question": "Two and two make", "options": ["four", "five", "New York City"]},
]
GENERATION = {"until": ["\n", "."], "max_gen_toks": 8}
TASKS = {
    "multiple_choice": {"doc_to_text": "question", "doc_to_choice": "options", "doc_to_target": 0},
    "generate_until": {
        "doc_to_text": "question",
        "doc_to_target": "{{options[0]}}",
        "generation_kwargs": GENERATION,
    },
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "question"},
}


class Trial:
    """One served model, and a folder for the clients' files. Each client gives its differences."""

    def __init__(self, model, url, programs, folder):
        self.model, self.url, self.programs, self.folder = model, url, programs, folder

    def run(self, program, *arguments):
        private = {name: str(self.folder) for name in ("LLM_USER_PATH", "HF_HOME")}
        offline = {"HF_DATASETS_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "OPENAI_API_KEY": ""}
        done = subprocess.run(
            [self.programs / program, *map(str, arguments)],
            env=os.environ | private | offline,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        if done.returncode:
            sys.exit(f"{program} failed:\n{done.stderr[-3000:]}")
        return done.stdout

    def recipe(self, heading, language):
        docs = (ROOT / "docs" / "clients.md").read_text()
        block = re.search(rf"## {heading}\n.*?```{language}\n(.*?)```", docs, re.DOTALL)[1]
        if language == "python":  # These continue the page's first block.
            block = re.search(r"```python\n(.*?)```", docs, re.DOTALL)[1] + block
        return block.replace("http://127.0.0.1:8080", self.url)

    def ids(self, text):
        return self.model.mlx_tokenizer.encode(text, add_special_tokens=False)

    def lm_eval(self):
        data = self.folder / "rows.jsonl"
        data.write_text("\n".join(map(json.dumps, ROWS)))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        for kind, settings in TASKS.items():
            task = {"task": f"local_{kind}", "output_type": kind, "test_split": "test"}
            (self.folder / f"{kind}.yaml").write_text(json.dumps(task | source | settings))
        self.run(
            "lm_eval",
            *("--model", "local-completions", "--batch_size", 8, "--model_args"),
            f"model=any,base_url={self.url}/v1/completions,tokenizer_backend=remote",
            *("--tasks", ",".join(f"local_{kind}" for kind in TASKS)),
            *("--include_path", self.folder, "--output_path", self.folder, "--log_samples"),
        )
        for kind in TASKS:
            (log,) = self.folder.rglob(f"samples_local_{kind}_*.jsonl")
            differences = [
                getattr(self, kind)(asked, reported)
                for sample in map(json.loads, log.read_bytes().splitlines())
                for asked, (reported,) in zip(
                    sample["arguments"].values(), sample["resps"], strict=True
                )
            ]
            yield f"lm-eval {kind}", differences

    def multiple_choice(self, asked, reported):
        context = self.ids(asked["arg_0"])
        ids = context + self.ids(asked["arg_0"] + asked["arg_1"])[len(context) :]
        tokens = self.model.score(ids).tokens[len(context) :]
        logprob, is_greedy = reported
        if str(is_greedy) != str(all(token.rank == 1 for token in tokens)):
            return math.inf
        return float(logprob) - sum(token.logprob for token in tokens)

    def generate_until(self, asked, reported):
        options = {"stop_at": GENERATION["until"], "max_tokens": GENERATION["max_gen_toks"]}
        expected = self.model.complete(self.ids(asked["arg_0"]), **options).text
        return 0.0 if reported == expected else math.inf

    def loglikelihood_rolling(self, asked, reported):
        tokenizer = self.model.mlx_tokenizer
        ids = self.ids(tokenizer.bos_token or tokenizer.eos_token) + self.ids(asked["arg_0"])
        return float(reported) - self.model.score(ids).logprob

    def eli5(self):
        report = (
            "import json\n"
            "(shown,) = explanation.targets[0].weighted_spans.docs_weighted_spans\n"
            "print(json.dumps([shown.document, [weight for *_, weight in shown.spans]]))"
        )
        text, weights = json.loads(self.run("python", "-c", self.recipe("eli5", "python") + report))
        expected = self.model.complete("Name a colour.", max_tokens=12, chat=True)
        yield "eli5", differences_from(expected, text, map(math.log, weights))

    def llm(self):
        (self.folder / "extra-openai-models.yaml").write_text(self.recipe("llm", "yaml"))
        prompt, options = "The capital of France is", {"logprobs": 3, "max_tokens": 8}
        settings = [word for pair in options.items() for word in ("-o", *pair)]
        self.run("llm", "-m", "local", *settings, "-o", "temperature", 0, prompt)
        (logged,) = json.loads(self.run("llm", "logs", "-n", 1, "--json"))
        steps = [step for step in logged["response_json"]["logprobs"] if step.get("top_logprobs")]
        best = [max(step["top_logprobs"][0].values()) for step in steps]
        expected = self.model.complete(prompt, max_tokens=8, chat=False)
        yield "llm", differences_from(expected, logged["response"], best[: len(expected.tokens)])


def differences_from(expected, text, logprobs):
    if text != expected.text:
        return [math.inf]
    return [found - token.logprob for found, token in zip(logprobs, expected.tokens, strict=True)]


def tiny_models():
    sys.path.append(str(ROOT / "tests"))
    import tiny

    return {
        "tiny, no BOS": tiny.model(),
        "tiny, with a BOS": tiny.model(tokenizer=tiny.sentencepiece_tokenizer()),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--clients", type=Path, required=True, metavar="VENV")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    name = arguments.model
    verdicts = []
    for label, model in ({name: outlines_mlx.load(name)} if name else tiny_models()).items():
        print(label)
        server = Server(model, port=0, log_level="warning")
        with server.in_background() as url, tempfile.TemporaryDirectory() as folder:
            trial = Trial(model, url, arguments.clients / "bin", Path(folder))
            clients = [trial.lm_eval, trial.llm, *[trial.eli5] * model.has_chat_template]
            for what, differences in (result for client in clients for result in client()):
                worst = max(map(abs, differences))
                verdicts.append(worst < TOLERANCE)
                verdict = "agrees" if verdicts[-1] else "DIFFERS"
                print(f"  {what:30} {verdict}: {len(differences)} results, within {worst:.1e}")
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
