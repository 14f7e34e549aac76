# @package _global_
# One recipe for any dataset: boxes and masks on whole images, light enough for a laptop.
defaults:
  - override /model: mask_rcnn_light

epochs: 12
batch_size: 4
tiles:
  size: null
val:
  every_epochs: 6
