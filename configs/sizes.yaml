# The networks and budgets that `size` chooses from. detfit/planning/rules.py fits them to a dataset.
# A size starts from the first of its `detectors` that suits. Its `network` is for when there is none, or when the
# user shapes the network.
small:
  network:
    backbone.name: resnet18.a1_in1k
    model.norm: layer   # it trains on small windows, whose group statistics are not a whole image's
    model.fpn_channels: 64
    model.box_layers: [128, 128]
    model.mask_channels: 64
    model.mask_convs: 3
    model.roi_samples: 1
    model.anchor_positive_iou: 0.5   # more positives an image, for a short schedule
  optimiser: {optim.name: muon, optim.warmup_steps: 50}
  lr: 1.5e-3
  backbone_lr_scale: 0.15
  batch_size: 4
  image_sizes: [256, 640]   # the least and the most
  windows: [256, 320]       # likewise, for the side of a training window
  small_object: 36          # the side in pixels that the small objects should have
  regions: 96               # that an image trains the box head on, unless it is crowded
  copy_paste: 0.5           # the share of the windows that get objects from another image
  samples: 3200             # training windows of the least side, in the whole run
  epochs: [1, 200]
  validations: 3            # the most

medium:
  detectors:
    - &mask_rcnn {model: mask_rcnn_r50_coco, masks: true}
    - &faster_rcnn {model: faster_rcnn_r50_coco, masks: false}
  network: &full_width
    backbone.name: convnext_tiny.fb_in22k_ft_in1k
    model.norm: group
    model.fpn_channels: 256
    model.box_layers: [1024, 1024]
    model.mask_channels: 256
    model.mask_convs: 4
    model.roi_samples: 2
    model.anchor_positive_iou: 0.7
  optimiser: &adamw {optim.name: adamw, optim.warmup_steps: 200}
  lr: 2.8e-4
  backbone_lr_scale: 0.25
  batch_size: 16            # one pass on a large GPU, and four images each on four
  image_sizes: [512, 1024]
  windows: [640, 1024]
  small_object: 48
  regions: 512
  samples: 40000
  epochs: [6, 300]
  validations: 20

large:
  detectors:
    - {model: rf_detr_seg, masks: true, queries: 200, exact: false}
    - {model: rf_detr, masks: false, queries: 300, exact: false}
    - *mask_rcnn
    - *faster_rcnn
  network:
    <<: *full_width
    backbone.name: facebook/dinov2-base
  optimiser: *adamw
  lr: 2.0e-4
  backbone_lr_scale: 0.1
  batch_size: 16
  image_sizes: [640, 1344]
  windows: [768, 1024]
  small_object: 64
  regions: 512
  samples: 120000
  epochs: [12, 400]
  validations: 20
