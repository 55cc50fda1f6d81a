name: test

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
        os: [ubuntu-24.04, macos-latest, windows-latest] # later Ubuntu images have no Python 3.8
        python: ["3.8", "3.x"] # the oldest that we support, and the newest that the runner has
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m unittest test_mcp_daemonize # what `make test` runs; Windows has no make
      - run: python mcp_daemonize.py --check
