"""The job: joining it, devices, collectives and failure. The only importer of Horovod and mpi4py."""
