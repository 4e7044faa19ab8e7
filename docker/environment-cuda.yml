# detectron2 and the torch that it was built against, for CUDA 12.9. install.sh adds uniter.
name: uniter
channels:
  - conda-forge
dependencies:
  - python=3.11
  - cuda-version=12.9
  - detectron2=0.6=cuda129*
  - pytorch=2.12.*=cuda*
  - torchvision=0.27.*=cuda*
  - cuda-nvcc # DeepSpeed asks it for CUDA's version
  - cxx-compiler # for torch.compile, and for the operators that DeepSpeed builds on first use
  - pyarrow>=21 # PyPI's build loads the system's C++ library, which is too old for this torch
  - setuptools<82 # detectron2's model zoo imports pkg_resources
  - pip
