# Mask R-CNN at the usual widths, on an ImageNet backbone.
kind: rcnn              # set by the chosen option
masks: true
coco: false             # start from torchvision's COCO weights
weights: null           # a local copy of the COCO weights
default_size: 1024
norm: group             # of the pyramid and the heads: group, batch, or layer for a pyramid that norms each pixel alone
aligned_rois: true      # false for weights trained with torchvision's half-pixel offset
fpn_channels: 256       # the feature pyramid's width
anchor_scale: 8         # the anchor's side on each pyramid level, in strides
anchor_ratios: [0.5, 1, 2]   # height over width
anchor_positive_iou: 0.7   # the least IoU of an anchor with its object
rpn_convs: 1            # convolutions in the proposal network
anchors_per_image: 256  # sampled for the proposal loss
proposals: 1000         # kept for each image in training
test_proposals: 1000    # kept for each image at inference
rois_per_image: 512     # regions that train the box head
roi_samples: 2          # RoIAlign points along each side of a cell
box_convs: 0            # convolutions in the box head
box_layers: [1024, 1024]   # widths of the box head's linear layers
refine_boxes: false     # at inference, run the box head again on its own boxes, and average the logits
box_voting: false       # at inference, move each detection to the weighted mean of the boxes that nearly match it
mask_channels: 256      # the mask head's width
mask_convs: 4           # convolutions in the mask head
mask_rois_per_image: 128   # most regions that train the mask head
score_threshold: 0.05   # lower scores are never produced
nms_threshold: 0.5      # the IoU above which the less sure of two detections is dropped
