# python train.py --config examples/own_task.yaml
task: own_task.py:DiscOrSquare

data:
  workers: 0

batch:
  size: 32
  replicas: 2  # BatchNorm sees 16 samples, as it would on each of two GPUs

optim:
  name: adamw
  lr: 0.02
  weight_decay: 0.01
  schedule: cosine
  warmup_steps: 8

train:
  epochs: 8
