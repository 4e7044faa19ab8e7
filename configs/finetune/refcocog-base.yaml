# RefCOCOg, after the original's config.
output: runs/refcocog-base
task: referring
steps: 24000
examples_per_step: 128
model:
  checkpoint: runs/all-data-base/model
optimizer:
  learning_rate: 1.0e-4
  warmup: 0.0625
  max_grad_norm: 2
data:
  examples: data/refcocog/examples
  features: data/refcocog/features
