name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.12"]
        include:
          - { os: ubuntu-latest, python: "3.11" }
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      PYTEST_MARKER: extended or not extended # all tests
      PYSIDE6_MARKER: window # all panel tests under the second Qt binding
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os == 'Linux'
        run: make test
      - if: runner.os == 'Windows'
        uses: pyvista/setup-headless-display-action@v4 # OpenGL for napari
      - if: runner.os != 'Linux'
        run: |
          python -m pip install tox
          python -m tox
