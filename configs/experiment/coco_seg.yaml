# @package _global_
# Boxes and masks, light enough for a laptop.
defaults:
  - override /model: mask_rcnn_light

epochs: 12
batch_size: 4
val:
  every_epochs: 6
