"""Mesh data types and mesh processing on the host: signed distance grids, sampling, repair and decimation."""
