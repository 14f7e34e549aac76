# @package _global_
checkpoint: null    # a run folder, a checkpoint or exported weights
source: null        # a file, a folder or a pattern, of images or of videos
threshold: null     # the least score that is kept; null: the run's best-F1 threshold, or 0.5
pictures: true      # also draw the detections
to: null            # coco, yolo or labelme: also write the detections as pre-labels
