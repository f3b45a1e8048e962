name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # macos-15 is Apple silicon with a virtual GPU: it shows right numbers, but not speed.
        os: [ubuntu-latest, macos-15]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models
      - run: bash .ci/run

  metal:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
          cache: pip
      - run: pip install .
      - name: MLX must have a GPU here, or these runners would test the CPU again
        run: >
          python -c "import mlx.core as mx;
          assert mx.metal.is_available() and mx.default_device() == mx.gpu, 'MLX has no GPU';
          mx.eval(mx.ones(4) + 1)"
      - name: Check bfloat16, float32 and 4 bits
        shell: bash # With pipefail.
        run: |
          model=HuggingFaceTB/SmolLM2-135M-Instruct
          mlx_lm.convert --hf-path $model --mlx-path "$RUNNER_TEMP/4bit" --quantize
          for flags in "" "--dtype float32" "--model $RUNNER_TEMP/4bit"; do
            outlines-mlx check $flags | tee -a "$GITHUB_STEP_SUMMARY"
          done

  lowest-dependencies:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install uv
      - run: uv pip install --system --resolution lowest-direct -e ".[test]"
      - run: pytest -n 2 -m "not real_model"
