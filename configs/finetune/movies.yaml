# Ready vectors, with no encoder. finetune/fusions.sh prepares the data.
output: runs/movies/finetune
task: {name: multilabel, threshold: 0.3}
steps: 600
examples_per_step: 128
validate_every: 100
log_every: 100
save_every: 0
fusion:
  name: gmu
  width: 256
model:
  dropout: 0.3
optimizer:
  learning_rate: 2.0e-3
  warmup: 0.1
data:
  examples: runs/movies/examples
