# nanoGPT's run for a CPU, on Tiny Shakespeare: data/tinyshakespeare/input.txt of karpathy/char-rnn.
#
#   normlab datasets add input.txt --name shakespeare --task text --shares 90/9.9/0.1
#   normlab submit examples/papers/nanogpt.yaml --wait
name: nanoGPT on Tiny Shakespeare
dataset: shakespeare
network:
  preset: {type: transformer, depth: 4, width: 128, heads: 4, context: 64}
  norm: {type: layer_norm}
training:
  steps: 2000
  batch_size: 12
  optimizer: {type: adamw, lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1, norm_weight_decay: 0}
  warmup_steps: 100
  final_lr_factor: 0.1
  clip_grad_norm: 1
