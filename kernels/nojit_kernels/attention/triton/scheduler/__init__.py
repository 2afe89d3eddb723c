"""Cut a batch into KV splits on the device, and queue them. Work is counted in KV tiles of one KV head.

`nojit_kernels.attention.testing.scheduler` does the same in NumPy, and is the place to start reading.
"""
