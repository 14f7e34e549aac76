# @package _global_
# coco_seg without the masks.
defaults:
  - coco_seg
  - override /model: auto_boxes
