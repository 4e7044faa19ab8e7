# What uniter needs that PyPI lacks. install.sh adds the rest with pip, CUDA's libraries too.
channels:
  - conda-forge
dependencies:
  - python=3.14
  - cxx-compiler # for torch.compile, and for the operators that DeepSpeed builds on first use
  - cuda-version=13.2 # that of PyPI's torch
  - cuda-nvcc # DeepSpeed asks it for CUDA's version
  - pip
