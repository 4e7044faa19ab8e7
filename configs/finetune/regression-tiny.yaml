# A first model for your own numbers: a few hundred to a few thousand examples, on a CPU.
output: runs/regression
task: regression
steps: 400
examples_per_step: 32
validate_every: 0 # only at the end: a few held-out photos are too few to choose weights by
log_every: 20
model:
  preset: tiny
optimizer:
  learning_rate: 2.0e-4
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: data/regression
  features: data/features
