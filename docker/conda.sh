# shellcheck shell=bash
# What install.sh and detectron2.sh share: their arguments, and making an environment.

docker=$(cd "$(dirname "$0")" && pwd)

# create NAME USAGE VARIANT PREFIX: make the environment of NAME-VARIANT.yml, and set `prefix`.
create() {
    local file=$docker/$1-${3:-}.yml
    if [[ ! -f $file || -z ${4:-} ]]; then
        echo "usage: $0 $2" >&2
        exit 1
    fi
    prefix=$(realpath --canonicalize-missing "$4")
    if [[ -e $prefix ]]; then
        echo "$prefix exists already. Remove it, or choose another folder." >&2
        exit 1
    elif ! command -v "${MAMBA:=micromamba}" >/dev/null; then
        echo "There is no program $MAMBA. Install micromamba, or name it in MAMBA." >&2
        exit 1
    fi
    # A login node or an image builder has no driver for the solver to find.
    CONDA_OVERRIDE_CUDA=${CONDA_OVERRIDE_CUDA:-13.2} "$MAMBA" create --yes --quiet \
        --override-channels --channel conda-forge --prefix "$prefix" --file "$file"
}
