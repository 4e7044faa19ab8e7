#!/usr/bin/env bash
# Fusions against the plain head on DAQUAR, with three seeds each, as a table.
#
#   finetune/daquar_fusions.sh FLICKR8K_WORK DAQUAR_WORK [arguments for uniter compare]
#
# These are the folders that pretrain/flickr8k.sh and finetune/daquar.sh worked in.
set -euo pipefail

flickr=${1:?give the Flickr8k run} work=${2:?give the DAQUAR run}
shift 2

uniter compare daquar output="$work/fusions" model.checkpoint="$flickr/pretrain/model" \
    data.examples="$work/examples" data.features="$work/features" "$@" \
    --fusions plain,linear_sum,gmu,lmf,tfn
