task: reid
base: reid_1gpu
model:
  trunk: tiny_for_tests
  pretrained: false
data:
  name: folder
  root: people
  crop:
  - 32
  - 32
  resize: null
  workers: 0
  val_fraction: 0.25
  split: test
  erasing: released
  boxes: detected
batch:
  size: 8
  replicas: 2
  norm: replica
  drop_last: false
optim:
  name: sgd
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  momentum: 0.9
  weight_decay: 0.0005
  clip_value: null
  schedule: step
  milestones:
  - 40
  - 80
  gamma: 0.1
  patience: 10
train:
  epochs: 100
  max_steps: 2
  val_every: 5
  val_every_steps: null
  save_every: 200
  save_minutes: 15.0
memory:
  card: auto
  host: auto
  precision: fp64
  step: auto
  chunk: null
  recompute: auto
  redo: 0
  park: none
  rewrites: true
  channels_last: false
  compile: false
weights: null
out: reid
seed: 0
device: cpu
eval:
  protocol: auto
  camera_filter: true
  cascade: 100
predict:
  top: 10
