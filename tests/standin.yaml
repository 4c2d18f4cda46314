# The engine's tests train this tiny task. 23 samples in batches of 10 give replicas of 3, 3, 3, 1 and 1, 1, 1.
task: tests.standin:StandIn
data: {name: sample, crop: [8, 8], workers: 0}
batch: {size: 10, replicas: 4}
optim: {lr: 1e-2, weight_decay: 1e-3}
train: {epochs: 2}
memory: {precision: fp64}
