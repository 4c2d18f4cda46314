# python train.py --config psmnet_1gpu.yaml data.root=/path/to/sceneflow
#
# PSMNet (Chang and Chen, CVPR 2018) on Scene Flow, from scratch. The authors ran a batch of 12 on four
# Titan Xp cards with DataParallel: BatchNorm sees 3 pairs, and the loss is one mean over the whole batch.
# Without data, this makes a short run on a built-in sample.
task: psmnet

model:
  variant: stackhourglass
  max_disparity: 192

data:
  name: sceneflow
  crop: [256, 512]

batch:
  size: 12
  replicas: 4
  norm: replica

optim:
  name: adam
  lr: 1e-3

train:
  epochs: 10

memory:
  card: auto
  precision: auto
