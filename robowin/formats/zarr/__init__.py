"""Zarr replay buffers, as diffusion_policy and UMI write them, read without the `zarr` package."""
