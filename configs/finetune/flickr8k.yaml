# A tiny model that searches Flickr8k. finetune/flickr8k_retrieval.sh prepares the data.
output: runs/flickr8k-retrieval/run
task:
  name: retrieval
  contrastive: true
  group: 256
  feature_dropout: 0.1
  validation_images: 1000
steps: 585 # five epochs
examples_per_step: 256
validate_every: 0
save_every: 200
model:
  preset: tiny
optimizer:
  learning_rate: 2.0e-3
  warmup: 0.1
  weight_decay: 0.1
  max_grad_norm: 2
data:
  examples: runs/flickr8k-retrieval/examples
  features: runs/flickr8k-retrieval/features
