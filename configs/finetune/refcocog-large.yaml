# RefCOCOg, with the base model's settings: the original has none for large.
output: runs/refcocog-large
task: referring
steps: 24000
examples_per_step: 128
model:
  checkpoint: runs/all-data-large/model
optimizer:
  learning_rate: 1.0e-4
  warmup: 0.0625
  max_grad_norm: 2
data:
  examples: data/refcocog/examples
  features: data/refcocog/features
