# Narrow heads and few regions, for a laptop.
defaults:
  - mask_rcnn
  - _self_

default_size: 512
fpn_channels: 64
anchor_scale: 4
proposals: 300
test_proposals: 200
rois_per_image: 64
box_layers: [256, 256]
mask_channels: 64
mask_convs: 3
mask_samples: 1
mask_rois_per_image: 12
