# A tiny model for Flickr8k retrieval. finetune/flickr8k_retrieval.sh prepares the data.
output: runs/flickr8k/finetune
task: {name: retrieval, validation_images: 100}
steps: 2000
examples_per_step: 48
validate_every: 500
save_every: 1000
model:
  preset: tiny
optimizer:
  learning_rate: 3.0e-4
  head_multiplier: 1
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: runs/flickr8k/examples
  features: runs/flickr8k/features
