# detectron2 and the torch that it was built against, for uniter's child process on a GPU.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - cuda-version=12.9
  - detectron2=0.6=cuda129*
  - pytorch=2.12.*=cuda*
  - torchvision=0.27.*=cuda*
  - safetensors
  - setuptools<82 # detectron2 imports pkg_resources
