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
          - { system: macos-arm64, runner: macos-15, backend: metal }
          - { system: windows-x86-64, runner: windows-2022, backend: cpu }
          - { system: linux-x86-64-cuda, runner: ubuntu-22.04, backend: cuda }
          - { system: windows-x86-64-cuda, runner: windows-2022, backend: cuda }
          # The older image has no glslc.
          - { system: linux-x86-64-vulkan, runner: ubuntu-24.04, backend: vulkan }
          - { system: windows-x86-64-vulkan, runner: windows-2022, backend: vulkan }
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 360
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
      - name: Install the CUDA toolkit
        if: matrix.backend == 'cuda'
        uses: Jimver/cuda-toolkit@v0.2.23
        with:
          # The first that builds for the RTX 50 series.
          cuda: "12.8.1"
      - name: Install Vulkan's headers and shader compiler
        if: matrix.backend == 'vulkan' && runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y glslc libvulkan-dev spirv-headers
      - name: Install the Vulkan SDK
        if: matrix.backend == 'vulkan' && runner.os == 'Windows'
        working-directory: ${{ runner.temp }}
        env:
          SDK: 1.4.357.0
        run: |
          curl --fail --location --output sdk.exe \
            "https://sdk.lunarg.com/sdk/download/$SDK/windows/vulkansdk-windows-X64-$SDK.exe"
          ./sdk.exe --accept-licenses --default-answer --confirm-command install
          echo "VULKAN_SDK=C:/VulkanSDK/$SDK" >> "$GITHUB_ENV"
          echo "C:/VulkanSDK/$SDK/Bin" >> "$GITHUB_PATH"
      - name: Build
        run: python scripts/dist.py --backend ${{ matrix.backend }}
      - name: Check that the GPU back end is in the wheel
        if: matrix.backend != 'cpu'
        run: python -m zipfile --list dist/llama_cpp_python-*.whl | grep "ggml-${{ matrix.backend }}"
      # No runner has a CUDA or Vulkan device, so those wheels answer on the CPU.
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
