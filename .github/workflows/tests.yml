name: tests
on:
  push:
  pull_request:
  schedule:
    - cron: "0 5 * * 1"  # Other libraries change without a push.

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - name: Install the CPU build of torch, which the stand-in devices need
        run: |
          python -m venv .venv
          .venv/bin/pip install "$(grep ^torch== requirements.txt)" --index-url https://download.pytorch.org/whl/cpu
      - run: bash .ci/run

  # The ends of pyproject.toml's ranges. This job has never run.
  versions:
    strategy:
      fail-fast: false
      matrix:
        resolution: [lowest-direct, highest]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - run: pip install uv
      - run: bash .ci/versions ${{ matrix.resolution }}
        env: { UV_TORCH_BACKEND: cpu }

  macos:
    runs-on: macos-15  # On macos-26, MPS has given wrong results: actions/runner-images#14380.
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - run: python tasks.py quick
      - name: Compare the real mps device with the CPU
        run: |
          .venv/bin/python -m train_utils.doctor --device mps
          .venv/bin/pytest tests/test_accelerator.py

  # This job has never run. Windows' file rules are simulated in tests/test_windows.py, on Linux.
  windows:
    runs-on: windows-2025
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - run: python tasks.py demo
      - run: python tasks.py test
      - run: python tasks.py slow
