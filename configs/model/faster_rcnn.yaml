defaults:
  - mask_rcnn
  - _self_

masks: false
