# python train.py --config dmmnet_1gpu.yaml data.root=/path/to/youtubevos weights=one-shot-model-youtubevos
#
# DMM-Net (Zeng et al., ICCV 2019) on YouTube-VOS, as its authors train it: 16 clips of 3 frames on four GPUs.
# BatchNorm sees one time step of one GPU's 4 clips, and each GPU's own loss is averaged. It starts from RVOS.
# First cache the proposals with `onecard prepare`. Without data, this makes a short run on a built-in sample.
task: dmmnet

model:
  backbone: resnet101.tv_in1k

data:
  name: youtubevos
  crop: [255, 448]

batch:
  size: 16
  replicas: 4
  norm: replica
  drop_last: true

optim:
  name: adam
  lr: 1e-3  # the decoder's
  heads_lr: 1e-4
  resnet_lr: 1e-5
  weight_decay: 1e-6

train:
  epochs: 2

memory:
  card: auto
  precision: auto
