# PyTorch on AMD GPUs, over the site's MVAPICH2-GDR. Set amdgpu_target to the site's GPUs.
spack:
  include: [../common.yaml]
  specs:
    - py-hpcdl frameworks=pytorch +mpi +rocm amdgpu_target=gfx90a
  view: false
  packages:
    mpi:
      require: mvapich2-gdr
