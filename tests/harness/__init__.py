"""What the tests and the benchmarks run Weir on: clusters, hosts, etcd, Kubernetes, Slurm and a VM.

The scripts in bench/ import this package through the link bench/harness, so they need no search
path. Only `fixtures` and `virtual_machine` need pytest.
"""
