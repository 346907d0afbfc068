# Fashion-MNIST's own benchmark table lists 93.4% for a small convnet with batch norm.
#
#   normlab datasets fetch fashion-mnist
#   normlab submit examples/papers/fashion-mnist.yaml --wait
name: A small convnet on Fashion-MNIST
dataset: fashion-mnist
network:
  preset: {type: convnet, channels: [32, 64], convs_per_stage: 2, hidden_channels: [256], dropout: 0.2}
training:
  epochs: 15
  batch_size: 128
  optimizer: {type: sgd, lr: 0.1, nesterov: true, weight_decay: 5e-4, norm_weight_decay: 0}
  warmup_steps: 400
  label_smoothing: 0.1
  random_crop: {padding: 1}
  random_horizontal_flip: {p: 0.5}
