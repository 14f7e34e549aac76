# D-FINE, from COCO weights; needs the extra `transformers`.
defaults:
  - detr
  - _self_

name: ustc-community/dfine-small-coco
