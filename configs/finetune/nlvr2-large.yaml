# NLVR2, after the original's config: 2 GPUs x 5120 tokens x 2 steps of accumulation.
output: runs/nlvr2-large
task: {name: nlvr2, variant: pair-attn}
steps: 5000
examples_per_step: 64
model:
  checkpoint: runs/all-data-large/model
optimizer:
  learning_rate: 2.0e-5
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: data/nlvr2/examples
  features: data/nlvr2/features
