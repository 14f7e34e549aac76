# mask_rcnn without the masks.
defaults:
  - mask_rcnn
  - _self_

masks: false
