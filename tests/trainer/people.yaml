base: reid_1gpu
model:
  backbone: tiny_for_tests
  pretrained: false
data:
  name: folder
  root: people
  crop: [32, 32]
  val_fraction: 0.25
  workers: 0
batch:
  size: 8
  replicas: 2
memory:
  precision: fp64
