#!/usr/bin/env bash
# Visual entailment on the part of e-SNLI-VE whose photos are in Flickr8k, with and without
# pretraining on the rest of Flickr8k.
#
#   finetune/esnlive.sh FLICKR8K FLICKR8K_WORK WORK [key=value ...]
#
# The first two are the folders that pretrain/flickr8k.sh was given.
set -euo pipefail

source=${1:?give the Flickr8k folder} flickr=${2:?give the Flickr8k run} work=${3:?give a folder}
shift 3
mkdir -p "$work"

# e-SNLI-VE calls a photo 123.jpg where Flickr8k calls it 123_abc.jpg. The photos that pretraining
# left out are just these. There is no training file, so the dev file is split by photo.
sed 's/^\([0-9]*\)_.*/s|,\1\\.jpg,|,&,|/' "$flickr/esnlive.txt" >"$work/names.sed"
sed -f "$work/names.sed" "$source/esnlive_dev.csv" >"$work/train.csv"
sed -f "$work/names.sed" "$source/esnlive_test.csv" >"$work/test.csv"
uniter import snli-ve "$work/train.csv" "$work/test.csv" --out "$work/examples" --holdout 0.15

"$(dirname "$0")/compare_starts.sh" esnlive "$work/examples" "$flickr/features" \
    "$flickr/pretrain/model" "$work" "$@"
