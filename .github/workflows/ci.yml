name: CI

on:
  push:
    branches: [main]
  pull_request:
  # A new release of a dependency can break nojit with no commit of ours.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      # Two CUDA builds of torch, the pinned and the newest, take 12 GB.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: bundle-tpu-lowered-only-python${{ matrix.python }}
          path: artifacts/
          if-no-files-found: error

  newest:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make check-newest NEWEST_PYTHON=python

  # Set the repository variable GPU_RUNNER to the label of a runner with an NVIDIA GPU, and GPU_TARGET unless it is sm90.
  gpu:
    if: vars.GPU_RUNNER && !github.event.pull_request.head.repo.fork
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 90
    env:
      TARGET: ${{ vars.GPU_TARGET || 'cuda:sm90' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make test-gpu
      - run: .venv/bin/nojit build shapes --target "$TARGET" --out build/gpu
      - run: .venv/bin/nojit verify build/gpu --target "$TARGET"
