#!/usr/bin/env bash
# Every fusion on one data set of ready vectors, with three seeds each, as a table.
#
#   finetune/fusions.sh movies FOLDER    WORK [arguments for uniter compare]
#   finetune/fusions.sh mosi   mosi.npz  WORK
#   finetune/fusions.sh mfeat  mfeat.npz WORK
set -euo pipefail

name=${1:?give movies, mosi or mfeat} source=${2:?give the data} work=${3:?give a folder}
shift 3

case $name in
movies) format=vector-multilabel inputs=(plot poster) holdout=0 ;;
mosi) format=vector-classification inputs=(text audio video) holdout=0.2 ;;
mfeat) format=vector-classification inputs=(fou fac kar pix zer mor) holdout=0.15 ;;
*) echo "There is no recipe for $name. Give movies, mosi or mfeat." >&2 && exit 2 ;;
esac

python "$(dirname "$0")/fusion_vectors.py" "$name" "$source" "$work"
uniter import "$format" "$work/vectors.npz" --out "$work/examples" --holdout "$holdout" \
    "${inputs[@]/#/--vector=}"
uniter compare "$name" output="$work/runs" data.examples="$work/examples" "$@"
