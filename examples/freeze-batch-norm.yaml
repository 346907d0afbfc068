# Should I freeze batch norm when I fine-tune? ResNet-18 on the ants and bees of PyTorch's transfer-learning
# tutorial. The images are small and the epochs few, so that a CPU can run it.
#
#   normlab models fetch timm/resnet18.a1_in1k
#   normlab datasets add hymenoptera_data --name ants-and-bees --image-size 96 --fit crop
#   normlab submit examples/freeze-batch-norm.yaml --wait
name: freeze-batch-norm
dataset: ants-and-bees
network:
  pretrained: resnet18.a1_in1k
  image_size: 64
training:
  epochs: 4
  optimizer: {type: adamw, lr: 0.002, base_batch_size: 32, backbone_lr_factor: 0.1}
  random_resized_crop: {scale: [0.5, 1]}
  random_horizontal_flip: {p: 0.5}
resources: {threads: 1}
seeds: [0, 1, 2]
sweep:
  network.norm: [{type: batch_norm}, {type: batch_norm, frozen: true}]
  training.batch_size: [2, 8, 32]
