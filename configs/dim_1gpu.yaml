# python train.py --config dim_1gpu.yaml data.root=/path/to/composition1k
#
# Deep Image Matting (Xu et al., CVPR 2017) on Composition-1k, as foamliu/Deep-Image-Matting-PyTorch trains it:
# a batch of 32 on two cards with DataParallel. BatchNorm sees 16 crops, and the loss is one mean over the
# unknown pixels of the whole batch. Without data, this makes a short run on a built-in sample.
task: dim

model:
  variant: default
  pretrained: false  # the released code means to load VGG-16's weights, but never does

data:
  name: composition1k
  crop: [320, 320]
  recipe: default
  trimap_passes: 1  # the released code means to draw up to 19, which gives trimaps more like the test set's

batch:
  size: 32
  replicas: 2
  norm: replica

optim:
  name: sgd
  lr: 0.01
  momentum: 0.9
  clip_value: 5
  schedule: rollback
  gamma: 0.6
  patience: 10

train:
  epochs: 1000

memory:
  card: auto
  precision: auto

seed: 7
