"""The worker processes of build, verify and tune, on this machine or on a Dask cluster."""
