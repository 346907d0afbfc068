# The network of wu-he.yaml with the L2 layers, which subtract no mean: without a bias before them, and with one.
#
#   normlab datasets fetch fashion-mnist
#   normlab submit examples/papers/l2-bias.yaml --wait
name: A bias before the L2 layers
dataset: fashion-mnist
network:
  preset: {type: resnet, depth: 8}
training:
  steps: 500
  batch_size: 32
  optimizer: {type: sgd, lr: 0.05, weight_decay: 1e-4}
  warmup_steps: 100
resources: {threads: 1}
seeds: [0, 1, 2]
sweep:
  network.norm: [normalize_scale, l2_norm]
  network.preset.bias: [auto, true]
