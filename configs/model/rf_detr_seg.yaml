defaults:
  - detr
  - _self_

name: Roboflow/rf-detr-seg-small
masks: true
