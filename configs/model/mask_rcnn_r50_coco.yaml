# @package _global_
# torchvision's maskrcnn_resnet50_fpn_v2, with its COCO weights.
defaults:
  - mask_rcnn@model
  - _self_
  - override /backbone: builtin
  - override /optim: auto

backbone:
  freeze: 2
model:
  coco: true
  resize: shortest
  default_size: 800
  norm: batch
  aligned_rois: false
  rpn_convs: 2
  proposals: 2000
  box_convs: 4
  box_layers: [1024]
