"""The GPUs that a program can be compiled for without one, by NVIDIA's published figures."""

from typing import NamedTuple

MOST_GPUS = 256


class Gpu(NamedTuple):
    """One model, in its SXM form. Sizes are in bytes."""

    name: str
    compute_capability: int
    cores: int
    units_per_core: int
    gigahertz: float
    memory: int
    bandwidth: int  # a second
    cache: int
    shared_memory_per_core: int

    def target_config(self) -> str:
        """Describes the GPU to XLA, as a `GpuTargetConfigProto` in text form."""
        figures = {
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            "threads_per_core_limit": 2048,
            "registers_per_core_limit": 65_536,
            "registers_per_block_limit": 65_536,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 65_535,
            "block_dim_limit_z": 65_535,
            "shared_memory_per_block": 49_152,
            "shared_memory_per_block_optin": self.shared_memory_per_core - 1024,
            "shared_memory_per_core": self.shared_memory_per_core,
            "core_count": self.cores,
            "fpus_per_core": self.units_per_core,
            "clock_rate_ghz": self.gigahertz,
            "device_memory_size": self.memory,
            "memory_bandwidth": self.bandwidth,
            "l2_cache_size": self.cache,
            "cuda_compute_capability": f"{{ major: {self.compute_capability} }}",
        }
        device = " ".join(f"{key}: {value}" for key, value in figures.items())
        return (
            f'gpu_device_info {{ {device} }} platform_name: "CUDA" '
            f'dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{self.name}"'
        )


_A100 = Gpu(
    name="NVIDIA A100-SXM4-80GB",
    compute_capability=8,
    cores=108,
    units_per_core=64,
    gigahertz=1.41,
    memory=int(79.15 * 2**30),
    bandwidth=2_039 * 10**9,
    cache=40 * 2**20,
    shared_memory_per_core=164 * 2**10,
)
GPUS = {
    "h100": Gpu(
        name="NVIDIA H100 80GB HBM3",
        compute_capability=9,
        cores=132,
        units_per_core=128,
        gigahertz=1.98,
        memory=84_942_979_072,
        bandwidth=3_352 * 10**9,
        cache=50 * 2**20,
        shared_memory_per_core=228 * 2**10,
    ),
    "a100": _A100,
    "a100-40gb": _A100._replace(
        name="NVIDIA A100-SXM4-40GB", memory=int(39.39 * 2**30), bandwidth=1_555 * 10**9
    ),
}
