# VQA v2, after the original's config: 8 GPUs x 3072 tokens x 4 steps of accumulation.
output: runs/vqa-large
task: vqa
steps: 5000
examples_per_step: 768
model:
  checkpoint: runs/all-data-large/model
optimizer:
  learning_rate: 5.0e-5
  warmup: 0.1
  max_grad_norm: 2
  head_multiplier: 10
data:
  examples: data/vqa/examples
  features: data/vqa/features
