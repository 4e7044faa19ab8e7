# Ready vectors, with no encoder. finetune/fusions.sh prepares the data.
output: runs/mfeat/finetune
task: classification
steps: 240
examples_per_step: 64
validate_every: 80
log_every: 80
save_every: 0
fusion:
  name: gmu
  width: 64
model:
  dropout: 0.2
optimizer:
  learning_rate: 3.0e-3
  warmup: 0.1
data:
  examples: runs/mfeat/examples
