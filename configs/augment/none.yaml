flip: 0.0               # probability of a horizontal flip
flip_pairs: []          # classes that a flip turns into each other: [[left_hand, right_hand]]
scale: [1.0, 1.0]       # times image_size, drawn once for each step
crop: 1.0               # times image_size: a larger image is cropped to this, at a random place
colour: 0.0             # strength of the brightness, contrast and saturation jitter
copy_paste: 0.0         # probability of pasting objects from another image; needs masks
