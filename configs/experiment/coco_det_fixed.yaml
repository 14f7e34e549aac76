# @package _global_
# coco_seg_fixed without the masks.
defaults:
  - coco_seg_fixed
  - override /model: faster_rcnn_light
