#!/usr/bin/env bash
# From Flickr8k's photos to a tiny model pretrained with all six objectives, on two ranks.
#
#   pretrain/flickr8k.sh FLICKR8K WORK [key=value ...]
#
# FLICKR8K holds images/, Flickr8k.token.txt, the three Flickr_8k.*Images.txt lists, and
# e-SNLI-VE's esnlive_dev.csv and esnlive_test.csv. It needs detectron2: see docs/install.md.
# Run it again after an interruption, and it goes on where it stopped.
set -euo pipefail

source=${1:?give the Flickr8k folder}
work=${2:?give a folder to work in}
shift 2
mkdir -p "$work"

uniter extract "$source/images" --out "$work/features" \
    --detector detectron2-imagenet --image-size 224

# e-SNLI-VE is scored on some of these photos, so pretraining must not see them. Its rows start
# with the photo's Flickr number, which in Flickr8k is the part of the name before the underscore.
sed -n 's/^\([0-9]\+\)\.jpg#.*/^\1_/p' "$source"/esnlive_{dev,test}.csv | sort -u >"$work/patterns"
cut -d '#' -f 1 "$source/Flickr8k.token.txt" | grep -f "$work/patterns" | sort -u >"$work/esnlive.txt"
rm "$work/patterns"
uniter import flickr "$source/Flickr8k.token.txt" --out "$work/examples" --exclude "$work/esnlive.txt"

deepspeed --num_gpus 2 --master_addr 127.0.0.1 --module uniter pretrain flickr8k \
    output="$work/pretrain" \
    data.flickr8k.examples="$work/examples" \
    data.flickr8k.features="$work/features" "$@"

uniter evaluate "$work/pretrain/model" --examples "$work/examples" --features "$work/features" \
    --split test --out "$work/pretrain/test"
