"""Correcting whole files and directories, in this process or on a Dask cluster."""
