# A first model that searches your own photos, from a few hundred captions or more, on a CPU.
output: runs/search
task: {name: retrieval, contrastive: true, feature_dropout: 0.1}
steps: 150
examples_per_step: 32
validate_every: 0 # only at the end: a few held-out photos are too few to choose weights by
log_every: 10
model:
  preset: tiny
optimizer:
  learning_rate: 1.0e-3
  warmup: 0.1
  weight_decay: 0.1
  max_grad_norm: 2
data:
  examples: data/captions
  features: data/features
