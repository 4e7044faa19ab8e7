# Second-stage pretraining on VCR, after the original's config: 4 GPUs x 6144 tokens x 4.
output: runs/vcr-second-stage-large
steps: 45000
examples_per_step: 384
max_wordpieces: 160
model:
  checkpoint: runs/all-data-large/model
optimizer:
  learning_rate: 3.0e-5
  warmup: 0.1
  max_grad_norm: null
data:
  vcr:
    examples: data/vcr/examples
    features: [data/vcr/true-boxes, data/vcr/detected]
    format: vcr
    mix: {itm: 0, mlm: 10, mrfr: 1, mrc_kl: 1}
