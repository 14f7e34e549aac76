# @package _global_
# Boxes and masks, with a recipe that is worked out from the dataset and from `size`.
defaults:
  - override /augment: auto
  - override /model: auto

epochs: auto
batch_size: auto
image_size: auto
data:
  balance: auto
ema:
  decay: auto
val:
  every_epochs: auto
