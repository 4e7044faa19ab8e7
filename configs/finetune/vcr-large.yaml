# VCR, after the original's config: 4 GPUs x 4000 tokens x 5 steps of accumulation.
output: runs/vcr-large
task: vcr
steps: 8000
examples_per_step: 40
max_wordpieces: 160
model:
  checkpoint: runs/vcr-second-stage-large/model
optimizer:
  learning_rate: 6.0e-5
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: data/vcr/examples
  features: [data/vcr/true-boxes, data/vcr/detected]
