# COCO and Visual Genome, after the original's config: 8 GPUs x 10240 tokens x 2.
output: runs/in-domain-base
steps: 200000
examples_per_step: 1408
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
    mix: {itm: 2, mlm: 2, mrfr: 1, mrc_kl: 1}
  vg:
    examples: data/vg/examples
    features: data/vg/features
    mix: {itm: 2, mlm: 2, mrfr: 1, mrc_kl: 1}
