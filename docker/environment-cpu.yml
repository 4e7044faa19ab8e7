# detectron2 and the torch that it was built against. install.sh adds uniter.
name: uniter
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6=cpu_py312*
  - pytorch=2.10.0=cpu_generic*
  - torchvision=0.25.0
  - pyarrow>=21 # PyPI's build loads the system's C++ library, which is too old for this torch
  - setuptools<82 # detectron2's model zoo imports pkg_resources
  - pip
