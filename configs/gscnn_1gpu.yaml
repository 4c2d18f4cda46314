# python train.py --config gscnn_1gpu.yaml data.root=/path/to/cityscapes
#
# Gated-SCNN (Takikawa et al., ICCV 2019) on Cityscapes, with the defaults of the authors' code: one 720x720 crop
# on each of eight GPUs, BatchNorm synchronised over all eight, and each GPU's own loss, averaged.
# The backbone starts from datasets/wider_resnet38.pth.tar; docs/gscnn.md says where to get it.
# Without data, this makes a short run on a built-in sample.
task: gscnn

model:
  backbone: wider_resnet38
  pretrained: true

data:
  name: cityscapes
  crop: [720, 720]

batch:
  size: 8
  replicas: 8
  norm: global
  drop_last: true

optim:
  name: sgd
  lr: 0.01
  momentum: 0.9
  weight_decay: 1e-4
  schedule: linear

train:
  epochs: 175

memory:
  card: auto
  precision: auto
