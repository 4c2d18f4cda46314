# python train.py --config dim_stage2_1gpu.yaml data.root=/path/to/composition1k
#
# The second stage: a new refiner learns behind the frozen encoder-decoder. It starts from
# runs/dim_stage1_1gpu, or from the run that weights= names.
base: dim_stage1_1gpu

model:
  stage: 2
  pretrained: false
