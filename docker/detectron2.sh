#!/usr/bin/env bash
# Make the conda-forge environment in which uniter runs detectron2. It needs micromamba.
#
#   docker/detectron2.sh cpu|cuda PREFIX
#
# install.sh and `make detectron2` call this with a PREFIX where uniter looks. For any other, set
# UNITER_DETECTRON2_PYTHON to PREFIX/bin/python.
set -euo pipefail
source "$(dirname "$0")/conda.sh"

create detectron2 "cpu|cuda PREFIX" "$@"
"$prefix/bin/python" -I -c "import torch, safetensors.torch, detectron2._C, detectron2.modeling"
