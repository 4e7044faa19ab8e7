#!/usr/bin/env bash
# Make a conda-forge environment with detectron2, DeepSpeed and this checkout of uniter.
#
#   docker/install.sh cpu|cuda PREFIX [EXTRAS]
#
# The Dockerfile and `make test-detectron2` both build theirs with this. It needs micromamba.
set -euo pipefail

usage="usage: $0 cpu|cuda PREFIX [EXTRAS]"
checkout=$(cd "$(dirname "$0")/.." && pwd)
variant=${1:?$usage}
prefix=$(realpath --canonicalize-missing "${2:?$usage}")
extras=${3:+[$3]}
environment=$checkout/docker/environment-$variant.yml

if [[ ! -f $environment ]]; then
    echo "$usage" >&2
    exit 1
elif [[ -e $prefix ]]; then
    echo "$prefix exists already. Remove it, or choose another folder." >&2
    exit 1
fi

# A login node or an image builder has no driver for the solver to find.
if [[ $variant == cuda ]]; then
    export CONDA_OVERRIDE_CUDA=${CONDA_OVERRIDE_CUDA:-12.9}
fi
"${MAMBA:-micromamba}" create --yes --quiet --override-channels --channel conda-forge \
    --prefix "$prefix" --file "$environment"
"$prefix/bin/python" -m pip install --quiet --editable "$checkout$extras"

# detectron2's compiled part would not load if pip had replaced the torch that it was built against.
"$prefix/bin/python" -c "import torch, torchvision.ops, detectron2._C, deepspeed"
"$prefix/bin/uniter" --help >/dev/null
