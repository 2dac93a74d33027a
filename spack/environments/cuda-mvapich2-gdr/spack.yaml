# PyTorch on NVIDIA GPUs, over the site's MVAPICH2-GDR. Set cuda_arch to the site's GPUs.
spack:
  include: [../common.yaml]
  specs:
    - py-hpcdl frameworks=pytorch +mpi +gdrcopy +cuda cuda_arch=80
  view: false
  packages:
    mpi:
      require: mvapich2-gdr
    py-torch:
      prefer: [+gloo]
