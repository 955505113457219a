name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is `python3`. The first is for the check on the newest JAX.
          python-version: |
            3.12
            3.11
          cache: pip
          cache-dependency-path: pyproject.toml
      - run: .ci/run
