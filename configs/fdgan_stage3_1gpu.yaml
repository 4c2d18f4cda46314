# python train.py --config fdgan_stage3_1gpu.yaml data.root=/path/to/market1501 weights=runs/fdgan_stage2_1gpu
#
# Stage III of FD-GAN: the step of stage II, in which the encoder learns too, with its BatchNorm frozen.
base: fdgan_stage2_1gpu

model:
  stage: 3
  verification_weight: 10

optim:
  lr: 1e-5
  identity_lr: 1e-4
  pose_lr: 1e-4
  milestones: [25]

train:
  epochs: 50
