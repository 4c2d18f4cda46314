# python train.py --config reid_1gpu.yaml data.root=/path/to/Market-1501-v15.09.15
#
# The Siamese ResNet-50 of FD-GAN's first stage (Ge et al., NeurIPS 2018) on Market-1501. The authors ran 256
# pairs with DataParallel: BatchNorm sees one card's share, each branch apart, and the loss is the mean over
# all pairs. They do not say on how many cards; four is our assumption.
# Without data, this makes a short run on a built-in sample.
task: reid

model:
  backbone: resnet50.tv_in1k
  pretrained: true

data:
  name: market1501
  crop: [256, 128]
  erasing: released

batch:
  size: 256
  replicas: 4
  norm: replica

optim:
  name: sgd
  lr: 0.01
  momentum: 0.9
  weight_decay: 5e-4
  milestones: [40, 80]
  gamma: 0.1

train:
  epochs: 100
  val_every: 5

memory:
  card: auto
  precision: auto
