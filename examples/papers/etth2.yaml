# Zeng et al., 2023: a linear model on ETTh2 (zhouhaoyi/ETDataset), with and without the last value subtracted.
#
#   python examples/papers/etth2.py ETTh2.csv long.csv
#   normlab datasets add long.csv --name etth2 --task forecast --label value --group series --horizon 720 --lookback 336
#   normlab submit examples/papers/etth2.yaml --wait
name: A linear forecast of ETTh2
dataset: etth2
network:
  preset: {type: mlp, hidden_channels: []}
training:
  steps: 1200
  batch_size: 224
  optimizer: {type: adamw, lr: 2e-3, weight_decay: 0}
  metric: mse
seeds: [0, 1]
sweep:
  network.input_norm: [none, last_value, revin]
