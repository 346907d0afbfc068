# Ioffe and Szegedy, "Batch Normalization" (2015), figure 1: three sigmoid layers of 100 units learn much faster
# with batch norm.
#
#   normlab datasets fetch fashion-mnist
#   normlab submit examples/papers/ioffe-szegedy.yaml --wait
name: A sigmoid MLP, after Ioffe and Szegedy
dataset: fashion-mnist
network:
  preset: {type: mlp, hidden_channels: [100, 100, 100], activation: sigmoid}
training:
  steps: 50000
  batch_size: 60
  optimizer: {type: sgd, lr: 0.1, momentum: 0}
  schedule: constant
seeds: [0, 1, 2]
sweep:
  network.norm: [{type: batch_norm}, {type: none}]
