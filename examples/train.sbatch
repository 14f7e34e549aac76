#!/usr/bin/env bash
# sbatch examples/train.sbatch DATASET RUN_DIR
# The same script serves every restart, on any number of nodes. Put RUN_DIR on a shared file system, or add save.mirror.
#SBATCH --job-name=detfit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# Some versions of srun do not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
  python -m detfit train +experiment=coco_seg size=medium batch_size=16 \
  "data.root=$1" "run_dir=$2" resume=auto
status=$?

# 143: two minutes before the time limit the ranks got SIGUSR1, and saved.
if [ "$status" -eq 143 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
