# python train.py --config dim_stage1_1gpu.yaml data.root=/path/to/composition1k
#
# The first of the paper's three stages, as open-mmlab/mmagic trains it on one card: the encoder-decoder, from
# VGG-16's ImageNet weights, on the alpha and compositional losses. dim_stage2_1gpu goes on from it.
base: dim_1gpu

model:
  variant: mmagic
  stage: 1
  pretrained: true

data:
  recipe: mmagic

batch:
  size: 1
  replicas: 1

optim:
  name: adam
  lr: 1e-5
  clip_value: null
  schedule: step  # without milestones, a constant rate

train:
  epochs: 1000000  # the run is counted in steps
  max_steps: 1000000
  val_every_steps: 40000
