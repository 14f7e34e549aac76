# tensorboard/ in the run folder.
kind: tensorboard
