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
train:
  epochs: 2
  max_steps: 2
  val_every: 1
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
  redo: auto
  park: auto
  rewrites: true
  channels_last: false
  compile: false
weights: null
out: standin
seed: 0
device: cpu
