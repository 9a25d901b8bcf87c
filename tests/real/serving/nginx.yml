# The load balancer of test_replicas.py.
channels:
  - conda-forge
dependencies:
  - nginx=1.31
