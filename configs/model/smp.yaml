# @package _global_
# For +experiment=semantic: any model of segmentation_models_pytorch; needs the extra `smp`.
defaults:
  - _self_
  - override /backbone: builtin
  - override /optim: auto

# Some decoders have dropout.
loss_group_size: 2
model:
  kind: smp
  name: Unet            # the architecture, such as FPN, DeepLabV3Plus or UPerNet
  encoder: tu-resnet18.a1_in1k   # one of that library's, or tu- and a timm name
  encoder_weights: imagenet      # null: random weights, and no download
  arguments: {}         # further arguments of the architecture
