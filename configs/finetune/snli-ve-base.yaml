# SNLI-VE, after the original's config: 2 GPUs x 4096 tokens x 4 steps of accumulation.
output: runs/snli-ve-base
task: snli-ve
steps: 4000
examples_per_step: 256
model:
  checkpoint: runs/all-data-base/model
optimizer:
  learning_rate: 8.0e-5
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: data/snli-ve/examples
  features: data/snli-ve/features
