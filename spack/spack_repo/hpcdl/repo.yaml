repo:
  namespace: hpcdl
  api: v2.0
