# Flickr30k retrieval with random negatives, after the original's config: 8 GPUs x 40 examples x 4.
output: runs/flickr30k-plain-base
task: retrieval
steps: 20000
examples_per_step: 1280
model:
  checkpoint: runs/all-data-base/model
optimizer:
  learning_rate: 5.0e-5
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: data/flickr30k/examples
  features: data/flickr30k/features
