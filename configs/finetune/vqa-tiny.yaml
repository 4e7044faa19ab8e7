# A first model for your own questions: a few hundred to a few thousand of them, on a CPU.
output: runs/vqa
# A small table has few answers that come twice, and one answer to each question.
task: {name: vqa, min_answer_count: 1, loss: softmax}
steps: 400
examples_per_step: 32
validate_every: 0 # only at the end: a few held-out photos are too few to choose weights by
log_every: 20
model:
  preset: tiny
# This learns more from few photos than the paper's head, which `fusion=null` brings back.
fusion:
  name: linear_sum
  states: separate
  width: 512
optimizer:
  learning_rate: 5.0e-4
  warmup: 0.1
  max_grad_norm: 2
data:
  examples: data/questions
  features: data/features
