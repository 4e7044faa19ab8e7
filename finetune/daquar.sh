#!/usr/bin/env bash
# Question answering on DAQUAR, with and without pretraining on Flickr8k.
#
#   finetune/daquar.sh DAQUAR FLICKR8K_WORK WORK [key=value ...]
#
# DAQUAR holds images/, data.csv and the two image lists. FLICKR8K_WORK is the folder that
# pretrain/flickr8k.sh worked in.
set -euo pipefail

source=${1:?give the DAQUAR folder} flickr=${2:?give the Flickr8k run} work=${3:?give a folder}
shift 3

uniter extract "$source/images" --out "$work/features" \
    --detector detectron2-imagenet --image-size 224

# Some answers are quoted lists. As for the baseline, the first item counts.
sed 's/,"\([^,"]*\),[^"]*",/,\1,/' "$source/data.csv" >"$work/questions.csv"
uniter import vqa "$work/questions.csv" --out "$work/examples" --holdout 0.1 \
    --split-file train="$source/train_images_list.txt" \
    --split-file test="$source/test_images_list.txt"

"$(dirname "$0")/compare_starts.sh" daquar "$work/examples" "$work/features" \
    "$flickr/pretrain/model" "$work" "$@"
