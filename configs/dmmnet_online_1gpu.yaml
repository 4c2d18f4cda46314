# python train.py --config dmmnet_online_1gpu.yaml data.root=/path/to/youtubevos weights=runs/dmmnet_1gpu
#
# The authors' online recipe for DMM-Net: fine-tuning on the given first masks of the videos that are to be predicted.
base: dmmnet_1gpu

model:
  raw_weight: 18
  feedback_epoch: 1  # the authors' epochs count on from the first recipe's two

optim:
  restore: true

data:
  online: true

train:
  epochs: 101
  val_every: 101
