name: demo
dataset: digits
network:
  norm: {type: batch_norm}
  preset: {type: convnet}
training:
  epochs: 20
  label_smoothing: 0.1
