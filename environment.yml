# scripts/run.sh builds this. Keep the dependencies last: for a GPU it adds one to their end.
name: ismt
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2=0.6
  - py-opencv
  - pycocotools>=2.0.11
  - huggingface_hub
  - safetensors
  - tensorboard
  - tqdm
  - msgspec
  - matplotlib-base
  - jinja2
  - onnx
  - onnxruntime
  - pip
  - hatchling
  - pytest
  - pytest-xdist
  - hypothesis
  - psutil
  - ruff
  - mypy
  - types-pyyaml
