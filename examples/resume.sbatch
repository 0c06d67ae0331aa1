#!/bin/bash
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
# From the repository's root: sbatch examples/resume.sbatch --algorithm sac
# SLURM sends USR1 two minutes before the time limit, and TERM when it pre-empts the job.

python examples/resume.py "$@" &
trainer=$!
trap 'kill -USR1 "$trainer"' USR1 TERM

# A signal ends `wait` early, so wait again until the trainer has gone.
while kill -0 "$trainer" 2>/dev/null; do wait "$trainer"; done
wait "$trainer"
status=$?

if [ "$status" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
