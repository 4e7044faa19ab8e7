# SNLI-VE, after the original's config: 4 GPUs x 4096 tokens x 2 steps of accumulation.
output: runs/snli-ve-large
task: snli-ve
steps: 4000
examples_per_step: 256
model:
  checkpoint: runs/all-data-large/model
optimizer:
  learning_rate: 3.0e-5
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: data/snli-ve/examples
  features: data/snli-ve/features
