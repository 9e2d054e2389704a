# UNRUN: this workflow passes actionlint, and has never been started.
name: CI

on:
  push:
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    # The tests install Debian's Chromium and Prometheus, which takes root.
    container: python:3.11-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Keep the compiled llama.cpp and the converted models
        uses: actions/cache@v4
        with:
          path: ~/.cache/foredraft
          key: foredraft-${{ hashFiles('pyproject.toml', 'scripts/install.py', 'tests/conftest.py') }}
          restore-keys: foredraft-
      - run: .ci/run
