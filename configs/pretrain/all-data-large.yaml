# All four data sets, after the original's config: 16 GPUs x 6144 tokens x 4.
output: runs/all-data-large
steps: 500000
examples_per_step: 3072
model:
  preset: large
optimizer:
  learning_rate: 5.0e-5
  warmup: 0.02
  max_grad_norm: 5
data:
  coco:
    examples: data/coco/examples
    features: data/coco/features
    mix: {itm: 6, mlm: 8, mrfr: 4, mrc_kl: 4}
  vg:
    examples: data/vg/examples
    features: data/vg/features
    mix: {itm: 9, mlm: 12, mrfr: 6, mrc_kl: 6}
  cc:
    examples: data/cc/examples
    features: data/cc/features
    mix: {itm: 9, mlm: 12, mrfr: 6, mrc_kl: 6}
  sbu:
    examples: data/sbu/examples
    features: data/sbu/features
    mix: {itm: 6, mlm: 8, mrfr: 4, mrc_kl: 4}
