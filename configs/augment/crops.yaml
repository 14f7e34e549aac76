# Small windows of a large image: the detail of a high image_size at the cost of a low one.
defaults:
  - standard
  - _self_

crop: 0.625
