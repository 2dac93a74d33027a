"""`horovodrun` and `horovod.run`, on top of hpcdl's launcher."""

HOROVOD_VERSION = "0.28.1"
