defaults:
  - standard
  - _self_

flip: auto
scale: auto
crop: auto
crop_at_object: auto
