# Wortsman et al., 2023: QK norm widens the range of learning rates that train. The data is that of nanogpt.yaml.
name: QK norm and the learning rate
dataset: shakespeare
network:
  preset: {type: transformer, depth: 4, width: 64, context: 32}
training:
  steps: 300
  batch_size: 16
  optimizer: {type: adamw, betas: [0.9, 0.95], weight_decay: 0}
  warmup_steps: 15
resources: {threads: 1}
seeds: [0, 1]
sweep:
  network.preset.qk_norm: [false, true]
tune:
  training.optimizer.lr: [1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3]
prune: false
