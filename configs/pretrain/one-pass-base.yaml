# All objectives in one pass, for a third of the steps of in-domain-base. Untuned at this size.
output: runs/one-pass-base
steps: 70000
examples_per_step: 1536
model:
  preset: base
optimizer:
  learning_rate: 5.0e-5
one_pass:
  sampled_words: 0  # beside twelve layers, the whole softmax costs little
data:
  captions:
    examples: data/captions
    features: data/features
