# @package _global_
# As near as it gets to the benchmark's stock recipe. The default model is torchvision's Mask R-CNN at full width.
defaults:
  - override /augment: flip
  - override /optim: sgd

model:
  proposals: 2000
