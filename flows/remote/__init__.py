"""Run a stage on a worker of the `gpu` pool, which may be on another host.

`dispatch` is the pipeline's side and `worker` is the worker's. Files travel through DVC
(`file_transfer`), and each side watches the other's `heartbeat`.
"""
