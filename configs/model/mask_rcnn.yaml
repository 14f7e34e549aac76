kind: rcnn
masks: true
coco: false             # start from torchvision's COCO weights
weights: null           # a local copy of those
default_size: 1024
norm: group             # group or batch
aligned_rois: true      # false for weights trained with torchvision's half-pixel offset
fpn_channels: 256
anchor_scale: 8         # the anchor's side on each pyramid level, in strides
anchor_ratios: [0.5, 1, 2]   # height over width
anchor_positive_iou: 0.7
rpn_convs: 1
anchors_per_image: 256
proposals: 1000
test_proposals: 1000
rois_per_image: 512
roi_samples: 2          # RoIAlign points along each side of a cell
box_convs: 0
box_layers: [1024, 1024]
refine_boxes: false     # at inference, run the box head again on its own boxes
mask_channels: 256
mask_convs: 4
mask_rois_per_image: 128
score_threshold: 0.05
nms_threshold: 0.5
