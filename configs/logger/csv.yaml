# metrics.csv in the run folder, rewritten with each checkpoint.
kind: csv
