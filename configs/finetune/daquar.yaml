# A tiny model on DAQUAR. finetune/daquar.sh prepares the data.
output: runs/daquar/finetune
task: {name: vqa, min_answer_count: 2, loss: softmax}
steps: 1200
examples_per_step: 64
save_every: 1000
model:
  preset: tiny
  dropout: 0.25
# On val, this beat the plain head.
fusion:
  name: linear_sum
  states: separate
  width: 512
optimizer:
  learning_rate: 5.0e-4
  head_multiplier: 3
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: runs/daquar/examples
  features: runs/daquar/features
  # The settings were chosen on val. The run itself trains on all that the baseline trained on.
  train_split: [train, val]
  validation_split: null
