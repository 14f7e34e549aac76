# For small objects. Set image_size to about twice the usual: training sees cheap windows of a smaller image, and
# inference the whole image at full size.
defaults:
  - standard
  - _self_

scale: [0.35, 0.8]
crop: 0.4
