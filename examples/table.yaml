# A small network for a table. table.py runs it on the UCI wine data; for a table of your own:
#
#   normlab datasets add customers.csv --name customers --label churned
#   normlab submit examples/table.yaml --wait --set dataset=customers
name: table
dataset: wine
network:
  layers:
    - {type: linear, features: 64}
    - {type: batch_norm, name: hidden_norm}
    - {type: relu}
    - {type: dropout, p: 0.1}
    - {type: linear}
training:
  epochs: 40
  batch_size: 16
  optimizer: {type: adamw, lr: 3e-3}
  early_stopping: {patience: 10}
