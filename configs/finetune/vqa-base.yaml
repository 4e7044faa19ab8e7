# VQA v2, after the original's config: 4 GPUs x 5120 tokens x 5 steps of accumulation.
output: runs/vqa-base
task: vqa
steps: 6000
examples_per_step: 800
model:
  checkpoint: runs/all-data-base/model
optimizer:
  learning_rate: 8.0e-5
  warmup: 0.1
  max_grad_norm: 2
  head_multiplier: 10
data:
  examples: data/vqa/examples
  features: data/vqa/features
