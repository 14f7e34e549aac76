# @package _global_
to: null            # coco, yolo or labelme
output: null        # a new or empty folder
