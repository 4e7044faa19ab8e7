# NLVR2, after the original's config: 1 GPUs x 10240 tokens x 1 steps of accumulation.
output: runs/nlvr2-base
task: {name: nlvr2, variant: pair-attn}
steps: 8000
examples_per_step: 40
model:
  checkpoint: runs/all-data-base/model
optimizer:
  learning_rate: 3.0e-5
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: data/nlvr2/examples
  features: data/nlvr2/features
