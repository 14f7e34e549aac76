# @package _global_
# For +experiment=semantic: any model of segmentation_models_pytorch; needs the extra `smp`.
defaults:
  - _self_
  - override /backbone: builtin
  - override /optim: auto

loss_group_size: 2      # some decoders have dropout
model:
  kind: smp
  masks: true
  name: Unet            # the architecture, such as FPN, DeepLabV3Plus or UPerNet
  encoder: tu-resnet18.a1_in1k   # one of that library's, or tu- and a timm name
  encoder_weights: imagenet      # null: random weights, and no download
  arguments: {}         # further arguments of the architecture
