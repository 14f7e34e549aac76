# @package _global_
runs: []            # run folders, checkpoints or a sweep's folder; differences are from the first, on the last one's data
split: val          # val or test
