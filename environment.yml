name: ismt
channels:
  - conda-forge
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
  - pytest
  - pytest-xdist
  - hypothesis
  - ruff
  - mypy
  - types-pyyaml
