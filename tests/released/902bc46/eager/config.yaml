task: tests.standin:StandIn
base: null
model:
  width: 6
  dropout: 0.25
  smallest: 1
data:
  name: sample
  root: null
  crop:
  - 8
  - 8
  resize: null
  workers: 0
  val_fraction: null
  split: val
  split_by: name
  limit: null
  val_limit: null
  bits: null
  train: 23
  val: 7
  poisoned: []
  unreadable: []
  broken: []
batch:
  size: 10
  replicas: 4
  norm: replica
  drop_last: false
optim:
  name: adam
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  momentum: 0.9
  weight_decay: 0.001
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
  ema_warmup: true
  smoke: false
  overfit: false
memory:
  card: auto
  host: auto
  precision: fp64
  step: eager
  chunk: null
  tile: auto
  recompute: all
  recompute_ops: auto
  offload: auto
  rewrites: true
  channels_last: auto
  compile: auto
  cudnn_benchmark: false
  self_check: true
weights: null
out: eager
seed: 0
seed_setup: false
device: cpu
