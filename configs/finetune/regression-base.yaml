# An untuned starting point: the original has no such task.
output: runs/regression-base
task: regression
steps: 3000
examples_per_step: 128
model:
  checkpoint: runs/all-data-base/model
optimizer:
  learning_rate: 5.0e-5
  warmup: 0.1
  max_grad_norm: 2
  head_multiplier: 10
data:
  examples: data/regression/examples
  features: data/regression/features
