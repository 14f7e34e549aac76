# Optuna chooses each trial's values from the scores so far. The keys are those of Hydra's Optuna plugin.
defaults:
  - sampler: tpe
  - _self_

n_trials: 20            # runs in all
direction: null         # maximize or minimize; null: as val.mode has it
params: null            # the search space, where the command does not give it: {optim.lr: "interval(1e-4,1e-2)"}
n_jobs: 1               # trials run one after another, each on all the ranks
