# @package _global_
# Narrow heads and few regions, for a laptop.
defaults:
  - mask_rcnn@model
  - _self_
  - override /optim: adamw_light

model:
  default_size: 512
  fpn_channels: 64
  anchor_scale: 4
  anchor_positive_iou: 0.5   # more positives an image, for a short schedule
  proposals: 300
  test_proposals: 300
  rois_per_image: 96
  roi_samples: 1
  box_layers: [256, 256]
  mask_channels: 48
  mask_convs: 3
  mask_rois_per_image: 12
  score_threshold: 0.02
