# python train.py --config gscnn_resnet50_1gpu.yaml data.root=/path/to/cityscapes
#
# The step of gscnn_1gpu with a dilated ResNet-50 for a backbone, whose ImageNet weights are downloaded.
# The authors released no such network, so there is no published score to hold it to.
# For ResNet-101, add model.backbone=resnet101.
base: gscnn_1gpu

model:
  backbone: resnet50
