# PyTorch on NVIDIA GPUs, over NCCL; the MPI starts the job. Set cuda_arch to the site's GPUs.
spack:
  include: [../common.yaml]
  specs:
    - py-hpcdl frameworks=pytorch +mpi +nccl +cuda cuda_arch=80
  view: false
  packages:
    mpi:
      require: mvapich
    py-torch:
      prefer: [+gloo]
