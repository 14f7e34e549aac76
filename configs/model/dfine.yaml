# D-FINE, from Objects365 and COCO weights; needs the extra `transformers`.
defaults:
  - detr
  - _self_

name: ustc-community/dfine-small-obj2coco
