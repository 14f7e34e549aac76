# @package _global_
# A narrow R-CNN on whole images, for measurements that need one recipe on any dataset.
defaults:
  - doctor/tiny
  - _self_

model:
  fpn_channels: 64
  proposals: 300
  test_proposals: 300
  rois_per_image: 96
  box_layers: [256, 256]
  mask_channels: 48
  mask_convs: 3
  score_threshold: 0.02
