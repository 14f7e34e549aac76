seed: 0
size: small
epochs: 40
batch_size: 3
micro_batch_size: 1
loss_group_size: null
image_size: 64
exact: true
batch_norm: frozen
gradient_checkpointing: false
compile: false
size_buckets: null
tiles:
  size: null
  overlap: 0.25
  whole_image: 0.1
data:
  root: /tmp/tmpfg6yhky0/data
  format: null
  train:
    annotations: null
    images: null
    dataset: null
  val:
    annotations: null
    images: null
    dataset: null
  test:
    annotations: null
    images: null
    dataset: null
  sources: []
  classes: null
  balance: 0.0
  holdout: 0.2
  crowd_as_objects: false
  exif: apply
  bands: null
  pixel_range: null
  max_unreadable: 20
  workers: null
model:
  masks: true
  resize: longest
  default_size: 512
  kind: rcnn
  coco: false
  weights: null
  norm: group
  aligned_rois: true
  fpn_channels: 16
  anchor_scale: 4.0
  anchor_ratios:
  - 0.5
  - 1.0
  - 2.0
  anchor_positive_iou: 0.5
  rpn_convs: 1
  anchors_per_image: 256
  proposals: 200
  test_proposals: 200
  rois_per_image: 16
  roi_samples: 1
  box_convs: 0
  box_layers:
  - 16
  refine_boxes: false
  mask_channels: 8
  mask_convs: 1
  mask_rois_per_image: 12
  score_threshold: 0.25
  nms_threshold: 0.5
backbone:
  freeze:
  - blocks.3
  - blocks.4
  unfreeze_at: null
  kind: timm
  name: test_efficientnet
  pretrained: false
  weights: null
  drop_path: 0.0
augment:
  flip: 0.5
  flip_pairs: []
  scale:
  - 0.55
  - 1.25
  crop: null
  crop_at_object: 0.0
  colour: 0.2
  copy_paste: 0.0
  mosaic: 0.0
  vflip: 0.0
  quarter_turns: false
  rotation: 0.0
  blur: 0.0
  transforms: []
optim:
  lr: 0.004
  backbone_lr_scale: 1.0
  layer_decay: 1.0
  weight_decay: 0.05
  momentum: 0.9
  warmup_steps: 50
  final_lr_scale: 0.01
  clip_norm: 5.0
  schedule: cosine
  milestones:
  - 0.67
  - 0.89
  name: adamw
ema:
  decay: 0.998
val:
  every_epochs: 20
  every_steps: null
  loss: false
  metrics: {}
  monitor: null
  mode: auto
  patience: null
  engine: hotcoco
trainer:
  accelerator: auto
  devices: auto
  num_nodes: auto
  precision: 32-true
  fast_dev_run: 0
  limit_train_batches: null
  limit_val_batches: null
  overfit_batches: 0
  max_time: null
  profiler: null
  detect_anomaly: false
save:
  every_steps: null
  every_minutes: 10.0
  keep: 1
  mirror: file:///tmp/tmpfg6yhky0/mirror
guards:
  restarts: 0
  hang_seconds: 600.0
  outage_seconds: 300.0
  checksum_every_steps: 500
  max_nonfinite_steps: 5
  memory_every_seconds: 10.0
  memory_fraction: 0.95
  memory_limit_mb: null
logger:
  kind: none
callbacks: {}
run_dir: /tmp/tmpfg6yhky0/stopped
resume: null
init_from: null
stop_at_step: 77
allow_data_change: false
trust_code: false
config_dir: null
checkpoint: null
split: val
annotations: null
predictions: null
baseline: null
source: null
threshold: null
output: null
to: null
pictures: true
