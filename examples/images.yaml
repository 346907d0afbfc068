# ResNet-20 on images, with the usual recipe.
#
#   normlab datasets fetch fashion-mnist
#   normlab submit examples/images.yaml --wait
name: resnet-20
dataset: fashion-mnist
network:
  norm: {type: batch_norm}
  preset: {type: resnet, depth: 20}
training:
  epochs: 10
  batch_size: 128
  optimizer: {type: sgd, lr: 0.1, nesterov: true, weight_decay: 5e-4, norm_weight_decay: 0}
  warmup_steps: 200
  label_smoothing: 0.1
  random_crop: {padding: 2}
  random_horizontal_flip: {p: 0.5}
