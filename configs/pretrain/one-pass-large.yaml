# All objectives in one pass, for a third of the steps of in-domain-large. Untuned at this size.
output: runs/one-pass-large
steps: 170000
examples_per_step: 3072
model:
  preset: large
optimizer:
  learning_rate: 5.0e-5
  warmup: 0.02
one_pass:
  sampled_words: 0  # beside 24 layers, the whole softmax costs little
data:
  captions:
    examples: data/captions
    features: data/features
