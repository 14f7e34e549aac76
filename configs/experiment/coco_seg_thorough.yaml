# @package _global_
# coco_seg_quick with larger images and windows, for longer, and with the middle of the backbone trained too.
defaults:
  - coco_seg_quick
  - _self_

epochs: 40
batch_size: 4
image_size: 640
augment:
  scale: [0.4, 1.2]
  crop: 0.4
backbone:
  freeze: [2, -1]   # the last stage has most of the weights, and small objects gain little from it
model:
  mask_channels: 64
