"""Run the frameworks' recipes in docs/clients.md against a server on loopback.

The frameworks live in a virtual environment of their own:

    python -m venv VENV
    VENV/bin/pip install "pydantic-ai-slim[openai]" openai-agents dspy langchain langchain-openai \\
        instructor litellm
    python benchmarks/server_frameworks.py --clients VENV

A scripted network must get each recipe to print what the script says. With --model, a real model
is served instead, and each recipe must run to its end, whatever it prints.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import outlines_mlx
from outlines_mlx.server import Server

# First, as this folder has a `templates` too.
sys.path[:0] = [str(Path(__file__).parents[1] / "tests" / it) for it in ("", "chat", "server")]

import forecaster  # noqa: E402

# No traces, telemetry or price lists.
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


def run(python, code):
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | OFFLINE | {"DSPY_CACHEDIR": folder, "PYTHONPATH": ""}
        return subprocess.run(
            [python, "-c", code], env=environment, capture_output=True, text=True, timeout=900
        )


def main():
    headings = re.findall(r"^### (.*)", forecaster.RECIPES, re.MULTILINE)
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--clients", type=Path, required=True, help="their virtual environment")
    parser.add_argument("--model")
    parser.add_argument("--only", nargs="+", choices=headings, default=headings)
    arguments = parser.parse_args()
    model = outlines_mlx.load(arguments.model) if arguments.model else forecaster.model()
    failed = []
    with Server(model, port=0, log_level="error").in_background() as url:
        for heading in arguments.only:
            code = forecaster.recipe(heading, url)
            done = run(arguments.clients / "bin" / "python", code)
            expected = forecaster.PRINTED[: code.count("print(")]
            is_right = arguments.model or done.stdout.splitlines() == expected
            print(f"{heading}: {done.stdout[:300]!r}", flush=True)
            if done.returncode or not is_right:
                failed.append(heading)
                print(done.stderr[-1500:])
    print(f"failed: {', '.join(failed) or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
