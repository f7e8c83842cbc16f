#!/bin/bash
# A sweep, written for Slurm:  muster wait $(muster submit squares.sh) && cat squares-*.out
#SBATCH --job-name=squares
#SBATCH --array=1-4%2
#SBATCH --mem=100M
#SBATCH --time=5
#SBATCH --output=%x-%a.out
#MUSTER --preemptible

echo "$SLURM_ARRAY_TASK_ID squared is $((SLURM_ARRAY_TASK_ID ** 2))"
