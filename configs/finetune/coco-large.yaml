# COCO retrieval with hard negatives, after the original's config: 16 GPUs x 8 examples.
output: runs/coco-large
task: {name: retrieval, negatives: 31, candidates: 399}
steps: 5000
examples_per_step: 128
model:
  checkpoint: runs/all-data-large/model
optimizer:
  learning_rate: 3.0e-5
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: data/coco/retrieval
  features: data/coco/features
