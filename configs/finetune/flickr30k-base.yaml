# Flickr30k retrieval with hard negatives, after the original's config: 16 GPUs x 8 examples.
output: runs/flickr30k-base
task: {name: retrieval, negatives: 31, candidates: 399}
steps: 5000
examples_per_step: 128
model:
  checkpoint: runs/all-data-base/model
optimizer:
  learning_rate: 5.0e-5
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: data/flickr30k/examples
  features: data/flickr30k/features
