# A tiny model on Flickr8k, with all six objectives. pretrain/flickr8k.sh prepares the data.
output: runs/flickr8k/pretrain
steps: 8000
examples_per_step: 128
validate_every: 2000
save_every: 2000
log_every: 100
model:
  preset: tiny
optimizer:
  learning_rate: 5.0e-4
data:
  flickr8k:
    examples: runs/flickr8k/examples
    features: runs/flickr8k/features
    mix: {itm: 8, mlm: 4, mrfr: 1, mrc: 1, mrc_kl: 1}
