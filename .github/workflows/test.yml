name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  PYTHON: python

jobs:
  # What .ci/run does, with a job for each Python: a runner's disk does not hold them all.
  linux:
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-quick PY=3.10, test-kaggle PY=3.12, test-quick PY=3.14]
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}

  # Nothing has run on these yet. Remove continue-on-error once they pass.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    continue-on-error: true
    steps:
      - name: Install make, and check files out as they are
        if: runner.os == 'Windows'
        run: |
          choco install make --no-progress
          git config --global core.symlinks true
          git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make demo
      - run: make test-quick
