# A tiny model on DAQUAR. finetune/daquar.sh prepares the data.
output: runs/daquar/finetune
task: {name: vqa, min_answer_count: 2}
steps: 1500
examples_per_step: 64
validate_every: 150
save_every: 1000
model:
  preset: tiny
optimizer:
  learning_rate: 3.0e-4
  head_multiplier: 10
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: runs/daquar/examples
  features: runs/daquar/features
