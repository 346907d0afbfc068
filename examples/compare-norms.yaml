# Which normalization holds up as the batch shrinks? Five norms × three batch sizes × three seeds,
# each at the learning rate that suits it.
#
#   normlab submit examples/compare-norms.yaml --wait
#   normlab submit examples/compare-norms.yaml --wait --set dataset=YOUR-IMAGES
name: norms-by-batch-size
dataset: digits
network:
  preset: {type: convnet, channels: [16, 32], hidden_channels: [64], bias: auto}
training:
  steps: 600 # Not epochs, which would give the small batches more updates.
  optimizer: {type: adamw}
seeds: [0, 1, 2]
sweep:
  network.norm:
    - {type: batch_norm}
    - {type: online_batch_norm}
    - {type: group_norm, groups: 4}
    - {type: normalize_scale}
    - {type: none}
  training.batch_size: [2, 8, 32]
tune:
  training.optimizer.lr: {low: 1e-4, high: 1, log: true}
