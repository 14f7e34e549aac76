# RF-DETR with masks, from COCO weights; needs the extra `transformers`.
defaults:
  - detr
  - _self_

name: Roboflow/rf-detr-seg-medium
masks: true
