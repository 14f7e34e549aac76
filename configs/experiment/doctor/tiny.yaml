# @package _global_
# For doctor's trials and the tests, which need a recipe that no dataset changes.
defaults:
  - override /optim: doctor/tiny

epochs: 12
batch_size: 4
tiles:
  size: null
model:
  default_size: 512
  anchor_scale: 4
  anchor_positive_iou: 0.5
  roi_samples: 1
  mask_rois_per_image: 12
