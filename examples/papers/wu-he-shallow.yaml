# The sweep of wu-he.yaml on a shallow network that flattens its last image. Batch norm hardly suffers here.
#
#   normlab datasets fetch fashion-mnist
#   normlab submit examples/papers/wu-he-shallow.yaml --wait
name: Norms by batch size, in a shallow network
dataset: fashion-mnist
network:
  layers:
    - {type: conv, channels: 16, stride: 2}
    - norm
    - relu
    - {type: conv, channels: 32, stride: 2}
    - norm
    - relu
    - {type: conv, channels: 64, stride: 2}
    - norm
    - relu
    - flatten
    - linear
training:
  epochs: 1
  optimizer: {type: sgd, lr: 0.05, base_batch_size: 32, weight_decay: 1e-4}
  warmup_steps: 100
seeds: [0, 1, 2]
sweep:
  network.norm:
    - {type: batch_norm}
    - {type: group_norm, groups: 4}
    - {type: online_batch_norm}
    - {type: normalize_scale}
    - {type: l2_norm}
  training.batch_size: [2, 8, 32]
