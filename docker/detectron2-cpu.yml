# detectron2 and the torch that it was built against, for uniter's child process.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6=cpu_py312*
  - pytorch=2.10.0=cpu_generic*
  - torchvision=0.25.0
  - safetensors
  - setuptools<82 # detectron2 imports pkg_resources
