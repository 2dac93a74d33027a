#!/bin/bash
#SBATCH --job-name=dropped
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --output=slurm-%j.out
#SBATCH --hold
# Written by hpcdl 0.1.0. Plain sbatch can run it again.
set -e

hpcdl_job=/home/user/project/.hpcdl/jobs/$SLURM_JOB_ID
(umask 077 && mkdir -p "$hpcdl_job")
rm -rf "$hpcdl_job"/{exit-code,cancelled,warning.seen,claimed,victim.*}
echo "$SLURM_JOB_ID $SLURMD_NODENAME" >"$hpcdl_job/started"
trap 'echo $? >"$hpcdl_job/exit-code"' EXIT
trap 'exit 143' TERM

# The ranks get this shell's variables, even where the site's default is --export=NONE.
export SLURM_EXPORT_ENV=ALL
hpcdl_threads=$((${SLURM_JOB_CPUS_PER_NODE%%[^0-9]*} / ${SLURM_TASKS_PER_NODE%%[^0-9]*}))
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((hpcdl_threads > 0 ? hpcdl_threads : 1))}

# Where the ranks of a torch.distributed program meet: on rank 0's node, at a port of this job.
mapfile -t hpcdl_hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${hpcdl_hosts[0]}
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

cat >"$hpcdl_job/rank.sh" <<'END_OF_WRAPPER'
#!/bin/bash
cd /home/user/project || exit
export PATH=/opt/hpcdl/bin:"$PATH"
# Slurm writes 2,2,1 as 2(x2),1.
hpcdl_tasks=$(awk -v RS=, -F '[(x)]+' -v node="$SLURM_NODEID" \
  '(nodes += $2 ? $2 : 1) > node { print $1 + 0; exit }' <<<"$SLURM_STEP_TASKS_PER_NODE")
export RANK=$SLURM_PROCID
export WORLD_SIZE=$SLURM_STEP_NUM_TASKS
export LOCAL_RANK=$SLURM_LOCALID
export LOCAL_WORLD_SIZE=$hpcdl_tasks
export HPCDL_JOB_RANK=$RANK HPCDL_VICTIM_FILE=${0%/*}/victim.$RANK
run_rank() {
  echo "$BASHPID" >&"$hpcdl_guard" && exec {hpcdl_guard}>&-
  export PYTHONUNBUFFERED=1
  exec true
}
# This shell stays to record the exit code. Slurm and mpirun_rsh signal only the process that they
# started, so it passes signals on: once, as the command has a process group of its own.
# The guard ends that group once this shell is gone, even by SIGKILL. It is no child of this shell,
# whose `wait` could then hang if a signal came just as the command ended.
guard() { read -r pid || return; read -r; sleep 1; kill -KILL -- "-$pid"; }
exec {hpcdl_guard}> >(set -m; guard <&0 &>/dev/null &)
wait $! 2>/dev/null
set -m
run_rank &
pid=$! stopped=
set +m
trap 'again=1 stopped=1; kill -INT -- "-$pid" 2>/dev/null' INT
trap 'again=1 stopped=1; kill -TERM "$pid" 2>/dev/null' HUP TERM
trap 'again=1; kill -USR1 "$pid" 2>/dev/null' USR1
trap 'again=1; kill -USR2 "$pid" 2>/dev/null' USR2
while again=; wait "$pid"; status=$?; [[ $again ]] || kill -0 "$pid" 2>/dev/null; do :; done
if [[ $status != 0 && ! $stopped ]]; then
  # The first failure is the job's exit code. A rank that only lost a peer gives that peer 5 s.
  for _ in {1..50}; do
    [[ -e $HPCDL_VICTIM_FILE && ! -e ${0%/*}/exit-code && ! $stopped ]] || break
    sleep 0.1
  done
  (set -o noclobber && echo "$status" >"${0%/*}/exit-code") 2>/dev/null &&
    echo "hpcdl: rank $RANK on $(uname -n) failed with exit code $status" >&2
  ((SECONDS > 1)) || sleep 1 # srun can drop the output of a task that fails as it starts
fi
exit "$status"
END_OF_WRAPPER
chmod u+x "$hpcdl_job/rank.sh"

srun --kill-on-bad-exit=1 "$hpcdl_job/rank.sh" && status=0 || status=$?
ls "$hpcdl_job" >/dev/null # makes NFS show what other nodes have written
# A launcher may report 1, or a rank that it killed, in place of the first failure.
[[ ! -s $hpcdl_job/exit-code ]] || status=$(<"$hpcdl_job/exit-code")
exit "$status"
