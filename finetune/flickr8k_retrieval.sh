#!/usr/bin/env bash
# Image-text retrieval on Flickr8k, from the photos to the test scores of a model that can search.
#
#   finetune/flickr8k_retrieval.sh FLICKR8K WORK [key=value ...]
#
# FLICKR8K holds images/, Flickr8k.token.txt and the three Flickr_8k.*Images.txt lists.
# Run it again after an interruption, and it goes on where it stopped.
set -euo pipefail

source=${1:?give the Flickr8k folder} work=${2:?give a folder to work in}
shift 2

uniter extract "$source/images" --out "$work/features" --detector dino
uniter import flickr "$source/Flickr8k.token.txt" --out "$work/examples"
uniter finetune flickr8k output="$work/run" \
    data.examples="$work/examples" data.features="$work/features" "$@"

# Add --shortlist 0 to score all five million pairs.
uniter evaluate "$work/run/model" --examples "$work/examples" --features "$work/features" \
    --out "$work/run/test"
