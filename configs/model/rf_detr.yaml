defaults:
  - detr
  - _self_

name: Roboflow/rf-detr-base
