name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # The oldest supported compiler, which also keeps new lints from failing old code.
      - run: rustup toolchain install 1.89 --component clippy,rustfmt && rustup default 1.89
      - run: .ci/run

  packages:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.10
            3.x
      - run: rustup update stable
      - run: scripts/check-packages python3.10 python

  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner:
          - ubuntu-latest
          - ubuntu-24.04-arm
          - macos-15-intel
          - macos-latest
          - windows-latest
          - windows-11-arm
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: rustup update stable
      - run: cargo test --locked --package distkern
      - uses: PyO3/maturin-action@v1
        with:
          # A target folder of its own, since on Linux this runs as another user in a container.
          args: --release --locked --out dist --target-dir wheel-target
          manylinux: auto
      - name: Test the wheel
        run: |
          python -m pip install --upgrade pip
          python -m pip install dist/*.whl --group test
          python -m pytest --numprocesses auto
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.runner }}
          path: dist
