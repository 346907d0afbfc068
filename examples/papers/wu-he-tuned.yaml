# The ends of wu-he.yaml's sweep and the L2 layers, with each norm at its own best learning rate.
#
#   normlab datasets fetch fashion-mnist
#   normlab submit examples/papers/wu-he-tuned.yaml --wait
name: Tuned norms by batch size, after Wu and He
dataset: fashion-mnist
network:
  preset: {type: resnet, depth: 8}
training:
  epochs: 1
  optimizer: {type: sgd, base_batch_size: 32, weight_decay: 1e-4}
  warmup_steps: 10
resources: {threads: 1}
seeds: [0, 1, 2]
sweep:
  network.norm: [batch_norm, group_norm, normalize_scale, l2_norm]
  training.batch_size: [2, 32]
tune:
  training.optimizer.lr: {low: 3e-3, high: 10, log: true}
trials: 6
