# RefCOCO+, with the base model's settings: the original has none for large.
output: runs/refcoco+-large
task: {name: referring, mlp: 2}
steps: 10000
examples_per_step: 128
model:
  checkpoint: runs/all-data-large/model
optimizer:
  learning_rate: 6.0e-5
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: data/refcoco+/examples
  features: data/refcoco+/features
