# @package _global_
# The GPU recipe: Mask R-CNN on a ResNet-50, from COCO weights.
defaults:
  - override /model: mask_rcnn_r50_coco
  - override /optim: adamw_finetune

epochs: 24
batch_size: 8
