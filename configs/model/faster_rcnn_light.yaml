defaults:
  - mask_rcnn_light
  - _self_

masks: false
