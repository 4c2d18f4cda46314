# python train.py --config fdgan_stage2_1gpu.yaml data.root=/path/to/market1501 weights=runs/reid_1gpu
#
# Stage II of FD-GAN (Ge et al., NeurIPS 2018): the generator and both discriminators learn, and the encoder is
# fixed. The authors' commands take 256 pairs with DataParallel. They do not say on how many cards; eight is our
# assumption, so BatchNorm sees 64 images of one branch. Without data, this makes a short run on a built-in sample.
task: fdgan

model:
  stage: 2
  backbone: resnet50.tv_in1k
  reconstruction_weight: 100
  verification_weight: 0
  same_pose_weight: 10

data:
  name: market1501
  pose_augmentation: gauss

batch:
  size: 256
  replicas: 8
  norm: replica

optim:
  name: adam
  lr: 1e-4
  betas: [0.5, 0.999]
  identity_lr: 1e-5
  pose_lr: 1e-3
  schedule: linear
  milestones: [50]

train:
  epochs: 100
  val_every: 5

memory:
  card: auto
  precision: auto
