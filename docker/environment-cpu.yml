# What uniter needs that PyPI lacks. install.sh adds the rest with pip.
channels:
  - conda-forge
dependencies:
  - python=3.14
  - cxx-compiler # for torch.compile, and for the operators that DeepSpeed builds on first use
  - pip
