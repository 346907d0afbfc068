# Xiong et al., 2020: post-norm needs a warm-up, and pre-norm does not. The data is that of nanogpt.yaml.
name: Which placement needs a warm-up
dataset: shakespeare
network:
  preset: {type: transformer, depth: 12, width: 64, context: 32, init: xavier}
training:
  steps: 200
  batch_size: 16
  optimizer: {type: adamw, lr: 1e-3, betas: [0.9, 0.98], weight_decay: 0}
resources: {threads: 1}
seeds: [0, 1]
sweep:
  network.preset.placement: [post, pre]
  training.warmup_steps: [0, 80]
