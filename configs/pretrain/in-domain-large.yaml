# COCO and Visual Genome, with the settings of the original's large run on all data.
output: runs/in-domain-large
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
    mix: {itm: 2, mlm: 2, mrfr: 1, mrc_kl: 1}
  vg:
    examples: data/vg/examples
    features: data/vg/features
    mix: {itm: 2, mlm: 2, mrfr: 1, mrc_kl: 1}
