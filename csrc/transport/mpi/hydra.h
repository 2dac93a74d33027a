#pragma once

namespace hpcdl::mpi {

// Has Hydra's mpiexec end the job with `status`, if its proxy is this process's parent.
// Hydra stops the other ranks only if it sees a rank's PMI socket close before it reaps that rank.
// It can lose this race, and always does if a forked child holds the socket.
void abort_hydra_job(int status);

}  // namespace hpcdl::mpi
