# Ready vectors, with no encoder. finetune/fusions.sh prepares the data.
output: runs/mosi/finetune
task: classification
steps: 150
examples_per_step: 64
validate_every: 30
log_every: 30
save_every: 0
fusion:
  name: gmu
  width: 64
model:
  dropout: 0.3
optimizer:
  learning_rate: 1.0e-3
  warmup: 0.1
data:
  examples: runs/mosi/examples
