# All four data sets, after the original's config: 8 GPUs x 10240 tokens x 6.
output: runs/all-data-base
steps: 200000
examples_per_step: 4224
model:
  preset: base
optimizer:
  learning_rate: 5.0e-5
  warmup: 0.05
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
