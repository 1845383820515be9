#!/bin/sh
# Every check and timing on a GPU: sh benchmarks/gpu.sh SITES CHECKPOINT [cuda|mps]
set -eu
device=${3:-cuda}
python -m pytest tests/segmentation/test_devices.py
python benchmarks/segmenting.py "$1" "$2" images megapixel folder --device "$device"
python benchmarks/training.py "$1" "$2" step finetune --device "$device"
for study in cells-sites cells-joining cells-models cells-paper; do
    python -m napari_fedcell simulate "$study" --data "$1" --out "${OUT:-study-results}/$study" --device "$device"
done
# The data of the other two studies lie beside SITES.
for pair in lesions:lesions/glioma grading:histology; do
    python -m napari_fedcell simulate "${pair%:*}" --data "$1/../${pair#*:}" --out "${OUT:-study-results}/${pair%:*}" --device "$device"
done
# The generalist's recipe needs CUDA, and continues from the shipped weights.
if [ "$device" = cuda ]; then
    weights=${OUT:-study-results}/generalist.safetensors
    python recipes/generalist/train.py "$1/.." src/napari_fedcell/models/generalist.safetensors "$weights" --seconds 1200
    python benchmarks/accuracy.py "$1" "$weights" sites diameter blank --device cuda
fi
