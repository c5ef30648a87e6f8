#!/bin/sh
# Write the images' lock files from pyproject.toml, at the tested versions.
# Needs uv, and passes it any arguments.
set -eu
cd "$(dirname "$0")/../.."

lock() {
    name=$1
    shift
    uv pip compile pyproject.toml --constraint constraints.txt --quiet --python-version 3.14 \
        --no-annotate --custom-compile-command deploy/locks/update.sh \
        --output-file "deploy/locks/$name.txt" "$@"
}

lock cuda --extra cuda --python-platform x86_64-manylinux_2_36 "$@"
# Resolved as for macOS, the same requirements bring no CUDA: plain onnxruntime, and torch without
# NVIDIA's libraries. The Dockerfile's `pip check` shows that the result is whole on Linux.
export MACOSX_DEPLOYMENT_TARGET=15.0
lock cpu --python-platform macos "$@"
lock train --extra train --python-platform macos "$@"
