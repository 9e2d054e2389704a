# UNRUN: this workflow passes actionlint, and has never been started.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        include:
          # A wheel needs a glibc as new as its builder's, so the older image is the better.
          - { system: linux-x86-64, runner: ubuntu-22.04, backend: cpu }
          - { system: linux-arm64, runner: ubuntu-22.04-arm, backend: cpu }
          - { system: macos-arm64, runner: macos-14, backend: metal }
          - { system: windows-x86-64, runner: windows-2022, backend: cpu }
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Tag the wheels for Apple silicon alone
        if: runner.os == 'macOS'
        run: |
          echo "MACOSX_DEPLOYMENT_TARGET=14.0" >> "$GITHUB_ENV"
          echo "_PYTHON_HOST_PLATFORM=macosx-14.0-arm64" >> "$GITHUB_ENV"
      - name: Build
        run: python scripts/dist.py --backend ${{ matrix.backend }}
      - name: Install outside the checkout, and have a model answer
        working-directory: ${{ runner.temp }}
        run: |
          python -m pip install "$GITHUB_WORKSPACE"/dist/*.whl
          foredraft doctor
          foredraft run smollm2-135m "What is the capital of France?" | grep Paris
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: dist/*.whl
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: wheels
      - name: Draft a release, with each system's wheels in one archive
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          for folder in wheels/*; do
            zip --junk-paths "foredraft-$GITHUB_REF_NAME-${folder#wheels/}.zip" "$folder"/*.whl
          done
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes ./*.zip
