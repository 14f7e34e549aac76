# torchvision's fasterrcnn_resnet50_fpn_v2, with its COCO weights.
defaults:
  - mask_rcnn_r50_coco
  - _self_

masks: false
