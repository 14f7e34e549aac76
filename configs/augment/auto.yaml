# standard, with the flips, scales, windows and pasting left to the plan.
defaults:
  - standard
  - _self_

flip: auto
scale: auto
crop: auto
crop_at_object: auto
copy_paste: auto
