#!/bin/sh
# Usage: get-nvcc.sh FOLDER
# Puts as much of CUDA 13.0 as Octavo's build needs into FOLDER, from NVIDIA's wheels on PyPI.
# Put FOLDER/bin on PATH to use it.
set -eu
folder=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python3 -m venv "$scratch/pip"
"$scratch/pip/bin/pip" install --quiet --target "$scratch/wheels" \
  'cuda-toolkit[nvcc,crt,nvvm,cudart,cccl,cublas]==13.0.*'
mv --no-target-directory "$scratch/wheels/nvidia/cu13" "$folder"
# A wheel cannot hold the links that nvcc and CMake look for.
ln -s lib "$folder/lib64"
ln -s libcudart.so.13 "$folder/lib/libcudart.so"
