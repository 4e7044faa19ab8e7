#!/usr/bin/env bash
# Finetunes a preset from BERT and from a pretrained model, and scores both on the test split.
# The recipes beside this file end with it.
#
#   finetune/compare_starts.sh PRESET EXAMPLES FEATURES PRETRAINED WORK [key=value ...]
set -euo pipefail

preset=$1 examples=$2 features=$3 pretrained=$4 work=$5
shift 5

for start in bert pretrained; do
    checkpoint=null
    if [[ $start == pretrained ]]; then checkpoint=$pretrained; fi
    uniter finetune "$preset" output="$work/$start" model.checkpoint="$checkpoint" \
        data.examples="$examples" data.features="$features" "$@"
    echo "Test scores, starting from $start:"
    uniter evaluate "$work/$start/model" --examples "$examples" --features "$features" \
        --out "$work/$start/test"
done
