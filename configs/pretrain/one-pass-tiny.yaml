# All objectives in one pass, for a two-layer BERT on a CPU. The settings were chosen on Flickr8k.
output: runs/one-pass-tiny
steps: 2400
examples_per_step: 64
validate_every: 600
save_every: 600
model:
  preset: tiny
  dropout: 0
optimizer:
  learning_rate: 1.0e-3
data:
  captions:
    examples: data/captions
    features: data/features
