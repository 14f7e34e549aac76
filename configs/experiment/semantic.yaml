# @package _global_
# A class for every pixel, with a recipe that is worked out from the dataset and from `size`.
defaults:
  - override /augment: auto
  - override /model: segmenter

task: semantic
epochs: auto
batch_size: auto
image_size: auto
model:
  masks: true
tiles:
  whole_image: 0        # no class is too large for a tile
data:
  balance: auto
val:
  every_epochs: auto
  monitor: val/miou
