#!/usr/bin/env bash
# Image-text retrieval on Flickr8k: zero-shot, and finetuned with and without pretraining.
#
#   finetune/flickr8k_retrieval.sh FLICKR8K FLICKR8K_WORK WORK [key=value ...]
#
# The first two are the folders that pretrain/flickr8k.sh was given.
set -euo pipefail

source=${1:?give the Flickr8k folder} flickr=${2:?give the Flickr8k run} work=${3:?give a folder}
shift 3

# All photos this time, so that the test split is the official thousand.
uniter import flickr "$source/Flickr8k.token.txt" --out "$work/examples"

echo "Test scores, zero-shot:"
uniter evaluate "$flickr/pretrain/model" --task retrieval \
    --examples "$work/examples" --features "$flickr/features" --out "$work/zero-shot"

"$(dirname "$0")/compare_starts.sh" flickr8k "$work/examples" "$flickr/features" \
    "$flickr/pretrain/model" "$work" "$@"
