task: examples.own_task:DiscOrSquare
base: null
model: {}
data:
  name: own
  root: null
  crop:
  - 256
  - 256
  resize: null
  workers: 0
  val_fraction: null
  split: val
  split_by: name
  limit: 48
  val_limit: null
batch:
  size: 16
  replicas: 2
  norm: replica
  drop_last: false
optim:
  name: adam
  lr: 0.02
  betas:
  - 0.9
  - 0.999
  momentum: 0.9
  weight_decay: 0.0
  clip_value: null
  schedule: step
  milestones: []
  gamma: 0.1
  patience: 10
  warmup_steps: 0
  power: 0.9
  clip_norm: null
  decay_norms_and_biases: true
  backbone_lr: 1.0
  restore: false
train:
  epochs: 2
  max_steps: 2
  val_every: 1
  val_every_steps: null
  save_every: 200
  save_minutes: 15.0
  max_hours: null
  validate: true
  ema: null
  smoke: false
  overfit: false
memory:
  card: auto
  host: auto
  precision: fp64
  step: auto
  chunk: null
  recompute: auto
  recompute_ops: auto
  offload: auto
  rewrites: true
  channels_last: auto
  compile: false
  cudnn_benchmark: false
  self_check: true
weights: null
out: shapes
seed: 0
device: cpu
