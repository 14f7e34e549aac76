# @package _global_
# A first result in a minute or two on a laptop: new heads on a frozen backbone, trained on small windows.
defaults:
  - coco_seg_fixed
  - override /augment: crops
  - override /optim: muon

epochs: 10
batch_size: 2
image_size: 512
tiles:
  size: auto
backbone:
  freeze: all
model:
  box_layers: [128, 128]
  refine_boxes: true
val:
  every_epochs: 10
