# RF-DETR, from COCO weights; needs the extra `transformers`.
defaults:
  - detr
  - _self_

name: Roboflow/rf-detr-medium
