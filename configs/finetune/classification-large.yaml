# An untuned starting point: the original has no such task.
output: runs/classification-large
task: classification
steps: 3000
examples_per_step: 128
model:
  checkpoint: runs/all-data-large/model
optimizer:
  learning_rate: 3.0e-5
  warmup: 0.1
  max_grad_norm: 2
  head_multiplier: 10
data:
  examples: data/classification/examples
  features: data/classification/features
