#!/usr/bin/env bash
# Install this checkout of uniter, with Python, DeepSpeed and detectron2, in one folder.
#
#   docker/install.sh cpu|cuda PREFIX [EXTRAS]
#
# detectron2 gets an environment of its own in PREFIX/detectron2, where uniter finds it.
# The Dockerfile builds its image with this. It needs micromamba.
set -euo pipefail
source "$(dirname "$0")/conda.sh"

create environment "cpu|cuda PREFIX [EXTRAS]" "$@"
"$docker/detectron2.sh" "$1" "$prefix/detectron2"

# DeepSpeed is built from source, and its build looks for the compilers and for CUDA.
export PATH=$prefix/bin:$PATH
python -m pip install --quiet --editable "$(dirname "$docker")${3:+[$3]}"
python -c "import deepspeed, uniter"
