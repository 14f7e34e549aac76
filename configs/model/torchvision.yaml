# @package _global_
# Any of torchvision's detection models, as it is.
defaults:
  - _self_
  - override /backbone: builtin
  - override /optim: auto

loss_group_size: 2
model:
  kind: torchvision
  name: fcos_resnet50_fpn   # any of its Faster and Mask R-CNN, RetinaNet, FCOS and SSD models
  pretrained: true      # torchvision's COCO weights
  weights: null         # a file in their place: the detector's, or a ResNet classifier's for its backbone
  masks: null           # null: if the model has a mask head
  score_threshold: 0.05
  arguments: {}         # for torchvision's builder: {nms_thresh: 0.5}
