#!/usr/bin/env bash
# Installs the peers that compare.py times: the Python ones into the active environment, and oneDNN, from conda-forge,
# under ~/.cache/dnnlx-peers. Needs x86-64 Linux, micromamba, and Debian's libxsmm-dev or its like.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")") folder=$HOME/.cache/dnnlx-peers
python -m pip install --quiet torch==2.13.0 matplotlib onnx onnxruntime opencv-python-headless scipy
python -m pip install --quiet --no-deps ncnn openvino # without OpenVINO's telemetry package
[[ -d $folder/onednn ]] || micromamba create --quiet --yes --prefix "$folder/onednn" -c conda-forge 'onednn=3.13.4=omp*'
c++ -O2 -std=c++17 -shared -fPIC "$here/comparison/native.cpp" -o "$folder/native.so" \
    -I"$folder/onednn/include" -L"$folder/onednn/lib" -Wl,-rpath,"$folder/onednn/lib" -ldnnl -lxsmm -lxsmmnoblas
