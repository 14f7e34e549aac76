defaults:
  - detr
  - _self_

name: ustc-community/dfine-small-coco
