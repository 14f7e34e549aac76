# @package _global_
# The network of `size` or of `init_from`: a whole detector, or an R-CNN whose anchors and regions follow the dataset.
defaults:
  - mask_rcnn@model
  - _self_
  - override /backbone: auto
  - override /optim: auto

model:
  masks: auto
  norm: auto
  fpn_channels: auto
  anchor_scale: auto
  anchor_ratios: auto
  anchor_positive_iou: auto
  proposals: auto
  test_proposals: auto
  rois_per_image: auto
  roi_samples: auto
  box_layers: auto
  refine_boxes: true
  box_voting: true
  mask_channels: auto
  mask_convs: auto
  mask_rois_per_image: auto
  score_threshold: 0.02
