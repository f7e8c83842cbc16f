name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    # The tests make network namespaces, and install Debian's packages.
    container:
      image: rust:1.95-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
        with:
          # The test of an upgrade builds the last release from its commit.
          fetch-depth: 0
      - uses: Swatinem/rust-cache@v2
      - run: apt-get update -q && apt-get install -qy python3-venv && rustup component add clippy rustfmt
      - run: tests/run

  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The action calls maturin itself, and not the build backend that generates `muster.v1`.
      - run: pip install grpcio-tools==1.71.2 && python python/build_backend.py
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist
          manylinux: auto
      - run: python -m venv /tmp/wheel && /tmp/wheel/bin/pip install dist/*.whl && /tmp/wheel/bin/python -I -c "import muster"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
