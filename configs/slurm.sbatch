#!/bin/bash
#SBATCH --nodes=8 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=64
#SBATCH --time=08:00:00 --requeue --signal=TERM@600
# From the checkout: sbatch configs/slurm.sbatch --train_data_dir DATA --output_dir OUTPUT
# The output folder must be on a disk that all nodes share. A requeued job continues from its last checkpoint.
set -euo pipefail
MAIN_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MAIN_NODE TORCH_ELASTIC_SHUTDOWN_TIMEOUT=580  # Time to save after the signal.

srun --kill-on-bad-exit bash -c 'exec accelerate launch --config_file configs/accelerate/fsdp2.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$((8 * SLURM_NNODES))" --machine_rank "$SLURM_NODEID" \
    --main_process_ip "$MAIN_NODE" --main_process_port 29500 --same_network \
    train_sdxl.py --resume_from_checkpoint latest "$@"' launch "$@"
