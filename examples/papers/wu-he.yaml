# Wu and He, "Group Normalization" (2018), figure 1: batch norm suffers as the batch shrinks, and group norm does not.
# As there, every run sees the same samples, and the learning rate follows the batch size.
#
#   normlab datasets fetch fashion-mnist
#   normlab submit examples/papers/wu-he.yaml --wait
name: Norms by batch size, after Wu and He
dataset: fashion-mnist
network:
  preset: {type: resnet, depth: 8}
training:
  epochs: 1
  optimizer: {type: sgd, lr: 0.05, base_batch_size: 32, weight_decay: 1e-4}
  warmup_steps: 100
resources: {threads: 1}
seeds: [0, 1, 2]
sweep:
  network.norm:
    - {type: batch_norm}
    - {type: group_norm, groups: 4}
    - {type: online_batch_norm}
  training.batch_size: [2, 8, 32]
