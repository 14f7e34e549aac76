defaults:
  - _self_
  - backbone: timm
  - augment: standard
  - optim: adamw
  - logger: tensorboard
  - model: mask_rcnn    # last, so that a model can choose the backbone and the optimiser that suit it

task: instances         # what is learned; +experiment=semantic makes it a class for every pixel
seed: 0                 # for the weights, the order of the images and their augmentation
size: auto              # small, medium or large: what the keys that are auto aim at; auto: medium on GPUs, else small
epochs: 24              # passes over the training images
batch_size: 16          # images in a step, over all ranks together
micro_batch_size: auto  # most images in one forward pass; auto: 4, more while a GPU has room, and fewer if memory is short
loss_group_size: null   # images that always share a pass, for models whose loss or random draws pool over images
image_size: null        # the side that model.resize scales to; null: the model's default, or less for small images
exact: false            # the same bits on any number of ranks
batch_norm: frozen      # live: BatchNorm uses and updates batch statistics, so the result depends on the rank count
gradient_checkpointing: false   # less memory for more time
compile: false          # torch.compile for the network's layers
size_buckets: auto      # pad steps to this many sizes; null: each to its own; auto: 6 with compile, else null

tiles:
  size: auto            # cut images into tiles of this many of their own pixels; auto: where scaling would erase objects
  overlap: 0.25         # the least share of a tile that its neighbour sees too
  whole_image: 0.1      # share of the steps that train on the whole image scaled down; 0: predict on tiles alone too

data:
  root: null            # the dataset's folder or zip file; null: the built-in demo set
  format: null          # null: recognised from the folder; docs/data.md lists the formats
  train: {annotations: null, images: null, dataset: null}   # paths relative to the root, or your own dataset
  val: {annotations: null, images: null, dataset: null}   # as data.train
  test: {annotations: null, images: null, dataset: null}   # as data.train
  sources: []           # several datasets in place of root: [{root: A}, {root: B, weight: 2}]
  classes: null         # train on these class names only
  class_ids: auto       # [[name, id], ...] that come first in the model, with these ids; auto: those of init_from
  balance: 0            # draw images more often whose class is in under this share of the commonest one's images
  holdout: 0.2          # share of the training images that validate when there is no validation split
  folds: null           # cross-validation: cut the training images into this many folds; null: 5 if data.fold is set
  fold: null            # the fold that validates, from 0; null: 0 if data.folds is set
  group_by: auto        # which images stay together in a holdout or a fold; docs/splits.md lists the choices
  leaked_images: drop   # training images that have a copy in the validation or test split: drop or keep
  undeclared_classes: ignore   # classes that one of the sources does not label: ignore them there, or background
  repair: []            # kinds of refused problem to repair; each refusal gives the value to type
  ignore_problems: []   # kinds of problem to neither refuse nor repair
  class_field: null     # the VIA attribute or CSV column that has the class; null: by its name
  ignore_index: auto    # class masks: values, colours or class names to leave out; auto: void, and 255 if it is no class
  crowd_as_objects: false   # take regions with iscrowd=1 for ordinary objects
  exif: apply           # apply or ignore EXIF rotation, where the declared size does not settle it
  bands: auto           # up to three bands or pages, from 0; auto: the first, where images have more; null: as a viewer
  pixel_range: auto     # [black, white] for images that are not 8-bit; auto: from the training images; null: 0 to 65535
  max_unreadable: 20    # missing or damaged images that may be skipped
  workers: null         # loader processes for each rank; null: none on a CPU, up to 4 for a GPU

# What every option of these groups has, your own included.
model:
  masks: false          # predict masks as well as boxes
  resize: longest       # the side that image_size applies to: longest, shortest or stretch
  default_size: 512     # the image size where image_size is null
  max_detections: null  # keep only an image's surest detections, at most this many; null: all
backbone:
  freeze: 0             # the first N stages (with the stem), the last -N, all, name patterns, or a list of these
  unfreeze_at: null     # train the frozen part too once this many epochs are done
augment:
  mosaic: 0.0           # probability of filling three quarters of the picture with windows of other images
  vflip: 0.0            # probability of a vertical flip
  quarter_turns: false  # turn by 0, 90, 180 or 270 degrees
  rotation: 0.0         # turn by up to this many degrees, either way
  blur: 0.0             # probability of a Gaussian blur
  transforms: null      # your own, which come last: [{_target_: ...}]
optim:
  schedule: cosine      # linear, step, constant, or your own function of the step as {_target_: ...}
  milestones: [0.67, 0.89]   # the shares of the run after which schedule=step divides the rate by ten

ema:
  decay: 0.998          # of the weight average that is validated; null: validate the raw weights

val:
  every_epochs: 1       # epochs between validations; the last epoch is always validated
  every_steps: null     # in place of every_epochs
  at_start: auto        # validate before the first step, which can then be the best; auto: if the heads are trained
  loss: false           # also log val/loss, which costs a second forward pass
  metrics: {}           # name: {_target_: a function of (predictions, truth), or a torchmetrics class}
  monitor: null         # the name in metrics.jsonl that picks best.ckpt; null: val/segm_ap with masks, else val/bbox_ap
  mode: auto            # max or min; auto: a torchmetrics class's higher_is_better, else min for a loss only
  patience: null        # stop after this many validations without a new best
  engine: hotcoco       # or pycocotools

trainer:
  accelerator: auto     # auto, cpu or cuda
  devices: auto         # ranks on each node, or a list of GPUs; auto: the launcher's count, every GPU, or one CPU rank
  num_nodes: auto       # auto: the launcher's count
  precision: auto       # 32-true, bf16-mixed or 16-mixed; auto: bf16 if there is any, fp16 on a V100 or T4, 32-true if exact
  fast_dev_run: false   # true or N: that many steps and validation batches, in a new folder and without a logger
  limit_train_batches: null   # a count or a share of the batches, each of batch_size images
  limit_val_batches: null   # likewise; 0: never validate
  overfit_batches: 0    # train and validate on the same few training batches
  max_time: null        # DD:HH:MM:SS for this start, which then saves and can be resumed
  profiler: null        # simple, advanced, pytorch, or {_target_: ...}; writes fit-profile*.txt to the run folder
  detect_anomaly: false   # autograd's anomaly detection

save:
  every_steps: null     # steps between checkpoints, besides those around each validation
  every_minutes: 10     # minutes between checkpoints
  keep: 2               # how many of the last checkpoints stay
  mirror: null          # a URL or a folder that gets a copy of the run: s3://bucket/run

guards:
  restarts: 3                # most restarts after a dead or hung rank or worker, or a stop by the memory guard
  hang_seconds: 600          # without progress, before the rank that is behind is named and the job ends
  outage_seconds: 300        # to wait for a disk that is away or full, and at the end for the mirror
  checksum_every_steps: 500  # how often the ranks' weights are compared, besides at the end
  max_nonfinite_steps: 5     # in a row, before the run stops; fp16 overflows do not count
  memory_every_seconds: 10   # how often memory is measured in full and logged
  memory_fraction: 0.95      # save and stop when this share of the limit is in use
  memory_limit_mb: null      # for one node's ranks and workers, besides the machine's and the cgroup's limits

callbacks: {}           # name: {_target_: a Lightning callback, ...}

run_dir: null           # where the results go; null: a new folder under runs/
resume: null            # a run folder, a checkpoint, the URL of either, or auto
init_from: null         # start a new run from this run folder, checkpoint or file of weights
init_classes: auto      # [[your class, the trained class that it starts as, or null], ...]; auto: by their overlap
stop_at_step: null      # save and stop after this step, leaving the schedule alone
allow_data_change: false   # resume although images or annotations have changed
trust_code: false       # run the code that a checkpoint names
config_dir: null        # set by --config-dir
