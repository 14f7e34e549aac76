# Small windows, most of them on an object. A step costs a fraction of the pixels, and inference sees the whole image.
defaults:
  - standard
  - _self_

scale: [0.5, 1.1]
crop: 0.375
crop_at_object: 0.7
