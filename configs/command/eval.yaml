# @package _global_
checkpoint: null    # a run folder, a checkpoint or an export
split: val          # train, val or test
annotations: null   # a COCO file, to score predictions without a model
predictions: null   # COCO results
baseline: null      # a checkpoint or a results file to compare with
