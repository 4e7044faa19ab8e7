# Ready vectors, with no encoder. finetune/fusions.sh prepares the data.
output: runs/movies/finetune
task: {name: multilabel, threshold: 0.25}
steps: 300
examples_per_step: 128
validate_every: 60
log_every: 60
save_every: 0
fusion:
  name: gmu
  width: 256
model:
  dropout: 0.5
optimizer:
  learning_rate: 3.0e-3
  warmup: 0.1
data:
  examples: runs/movies/examples
