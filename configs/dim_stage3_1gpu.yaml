# python train.py --config dim_stage3_1gpu.yaml data.root=/path/to/composition1k
#
# The third stage: the whole network learns from all three losses. It starts from
# runs/dim_stage2_1gpu, or from the run that weights= names.
base: dim_stage2_1gpu

model:
  stage: 3
