name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    name: ${{ matrix.system }}, Python ${{ matrix.python }}, ${{ matrix.qt }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: ubuntu-latest, python: "3.11", qt: pyqt5 }
          - { system: ubuntu-latest, python: "3.13", qt: pyqt6 }
          - { system: macos-latest, python: "3.12", qt: pyqt6 }
          - { system: windows-latest, python: "3.12", qt: pyqt5 }
          - { system: windows-latest, python: "3.12", qt: pyqt6 }
    env:
      QT_API: ${{ matrix.qt }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - name: Install OpenGL, which the Windows machines lack
        if: runner.os == 'Windows'
        uses: pyvista/setup-headless-display-action@v3
        with:
          pyvista: false
      - name: Install torch without CUDA, which is several GB smaller
        if: runner.os == 'Linux'
        run: |
          python -m venv .venv
          .venv/bin/pip install torch --no-deps --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu
      - run: python scripts/dev.py test
