task: reid
base: reid_1gpu
model:
  backbone: tiny_for_tests
  pretrained: false
  normalisation: backbone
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
  split_by: source
  limit: null
  val_limit: null
  bits: null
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
  warmup_steps: 0
  power: 0.9
  clip_norm: null
  decay_norms_and_biases: true
  backbone_lr: 1.0
  restore: false
train:
  epochs: 100
  max_steps: 2
  val_every: 5
  val_every_steps: null
  save_every: 200
  save_minutes: 15.0
  max_hours: null
  validate: true
  ema: null
  ema_warmup: true
  smoke: false
  overfit: false
memory:
  card: auto
  host: auto
  precision: fp64
  step: auto
  chunk: null
  tile: auto
  recompute: auto
  recompute_ops: auto
  offload: auto
  rewrites: true
  channels_last: auto
  compile: auto
  cudnn_benchmark: false
  self_check: true
weights: null
out: reid
seed: 0
seed_setup: true
device: cpu
eval:
  protocol: auto
  camera_filter: true
  cascade: 100
predict:
  top: 10
