# @package _global_
checkpoint: null    # a run folder, a checkpoint or an export
source: null        # a file, a folder or a pattern, of images and videos
threshold: null     # the least score that is kept; null: the run's best-F1 thresholds, or 0.5
pictures: true      # also draw the detections
to: null            # coco, yolo or labelme: also write the detections as pre-labels
