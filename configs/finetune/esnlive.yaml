# A tiny model on part of e-SNLI-VE. finetune/esnlive.sh prepares the data.
output: runs/esnlive/finetune
task: snli-ve
steps: 500
examples_per_step: 32
validate_every: 50
save_every: 1000
model:
  preset: tiny
optimizer:
  learning_rate: 5.0e-4
  head_multiplier: 1
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: runs/esnlive/examples
  features: runs/flickr8k/features
