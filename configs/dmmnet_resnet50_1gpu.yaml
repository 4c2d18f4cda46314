# python train.py --config dmmnet_resnet50_1gpu.yaml data.root=/path/to/youtubevos
#
# The authors' ResNet-50 recipe for DMM-Net, which starts from ImageNet alone.
base: dmmnet_1gpu

model:
  backbone: resnet50.tv_in1k

optim:
  heads_lr: 1e-3
  resnet_lr: 1e-4

train:
  epochs: 15
