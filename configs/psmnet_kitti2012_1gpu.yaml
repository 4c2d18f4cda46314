# python train.py --config psmnet_kitti2012_1gpu.yaml data.root=/path/to/kitti2012 weights=runs/psmnet_1gpu
#
# Fine-tunes a Scene Flow model on KITTI 2012 with the authors' batch of 12 on four cards: 160 pairs to
# train and 34 to validate. For a submission, see docs/psmnet.md.
base: psmnet_1gpu

data:
  name: kitti2012

optim:
  milestones: [200]
  gamma: 0.1

train:
  epochs: 300
