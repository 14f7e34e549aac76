# No augmentation.
flip: 0.0               # probability of a horizontal flip
flip_pairs: auto        # classes that a flip turns into each other: [[left_hand, right_hand]]; auto: by their names
scale: [1.0, 1.0]       # times image_size, drawn once for each step
crop: null              # times image_size, the side of a square window; null: the image's own size at scale 1
crop_at_object: 0.0     # probability that the window is put on an object, and not just anywhere
colour: 0.0             # strength of the brightness, contrast and saturation jitter
copy_paste: 0.0         # probability of pasting objects from another image; needs masks
