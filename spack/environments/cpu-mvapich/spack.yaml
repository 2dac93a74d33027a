# PyTorch on CPUs, over MVAPICH.
spack:
  include: [../common.yaml]
  specs:
    - py-hpcdl frameworks=pytorch +mpi
  view: false
  packages:
    mpi:
      require: mvapich
    py-torch:
      prefer: [~cuda +gloo]
