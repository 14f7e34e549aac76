# @package _global_
# For +experiment=semantic: a light decoder on any backbone.
defaults:
  - _self_
  - override /backbone: auto
  - override /optim: auto

model:
  kind: segmenter
  channels: auto        # the decoder's width
