name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  native:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    env:
      # MSVC has no vector extensions.
      CMAKE_GENERATOR_TOOLSET: ${{ startsWith(matrix.os, 'windows') && 'ClangCL' || '' }}
    steps:
      - uses: actions/checkout@v4
      - name: C++ tests
        shell: bash
        run: |
          cmake -B build/native -DOARLOCK_BUILD_TESTS=ON -DCMAKE_BUILD_TYPE=Release
          cmake --build build/native --config Release --parallel 4
          ctest --test-dir build/native --build-config Release --output-on-failure
      - name: Wheels, each with the Python tests
        uses: pypa/cibuildwheel@v3.2.1
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
