"""Measures torch_ext beside its peers, in one process. Run it with nothing else running."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from benchmarks import (
    device_suite,
    export_suite,
    gradient_suite,
    kernel_suite,
    layout_suite,
    length_suite,
    loop_suite,
    memory_suite,
    model_suite,
    op_suite,
    packing_suite,
    plain_suite,
    scientific,
    scientific_suite,
    slice_suite,
    transforms,
)
from benchmarks.kernels.cases import ARRAY_LOOPS, KERNELS
from benchmarks.loops import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="such as loops or gradients; all by default")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    parser.add_argument("--skip", nargs="+", choices=["jax", "inductor"], default=[], help="Inductor takes minutes")
    parser.add_argument("--rounds", type=int, default=5, help="the median of this many runs is reported")
    parser.add_argument(
        "--problems",
        type=Path,
        default=Path("../shared/planner"),
        metavar="FOLDER",
        help="the CSV files of the packing suite, relative to the checkout; by default %(default)s",
    )
    parser.add_argument("--time-limit", type=float, default=5, metavar="S", help="for each packing problem")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draws the result of the loops suite there")
    arguments = parser.parse_args()

    suites = {
        "loops": lambda: loop_suite.run(arguments.workloads, arguments.skip, arguments.rounds, arguments.chart),
        "plain": lambda: plain_suite.programs(arguments.rounds),
        "arrays": lambda: kernel_suite.run("Array loops", ARRAY_LOOPS, arguments.skip, arguments.rounds),
        "kernels": lambda: kernel_suite.run("Kernels in float64", KERNELS, arguments.skip, arguments.rounds),
        "scientific": lambda: scientific_suite.beside_jax("Scientific loops", scientific.CASES, arguments.rounds),
        "transforms": lambda: scientific_suite.beside_jax("Transforms", transforms.CASES, arguments.rounds),
        "fallbacks": lambda: scientific_suite.fallbacks(arguments.rounds),
        "libraries": lambda: plain_suite.libraries(arguments.rounds),
        "straight": plain_suite.straight_code,
        "float64": lambda: loop_suite.in_float64(arguments.workloads, arguments.skip, arguments.rounds),
        "large": lambda: loop_suite.with_more_data(arguments.workloads, arguments.skip, arguments.rounds),
        "awkward": lambda: loop_suite.in_awkward_shapes(arguments.skip, arguments.rounds),
        "load": lambda: loop_suite.under_load(arguments.workloads, arguments.rounds),
        "call": lambda: op_suite.cached_call(arguments.rounds),
        "export": lambda: export_suite.run(arguments.workloads, arguments.rounds),
        "memory": lambda: memory_suite.run(arguments.workloads, "jax" not in arguments.skip),
        "models": lambda: model_suite.forward_passes("inductor" not in arguments.skip, arguments.rounds),
        "decoding": lambda: model_suite.decoding(arguments.rounds),
        "packing": lambda: packing_suite.run(arguments.problems, arguments.time_limit),
        "cuts": packing_suite.cut_rectangles,
        "lengths": lambda: length_suite.run(arguments.skip, arguments.rounds),
        "gradients": lambda: gradient_suite.gradients(arguments.rounds),
        "training": lambda: gradient_suite.training(arguments.rounds),
        "slices": lambda: slice_suite.run(arguments.rounds),
        "top-k": lambda: op_suite.top_k(arguments.rounds),
        # Last, so that the other suites run in a process that has no device.
        "layouts": lambda: layout_suite.run(arguments.rounds),
        "generate": length_suite.generate_on_device,
        "recording": lambda: device_suite.recording(arguments.rounds),
        "device": lambda: device_suite.training(arguments.rounds),
    }
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(suites)}")

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as cache:
        # So that a first call is a first call.
        os.environ["TORCH_EXT_CACHE_DIR"] = ""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for name, run in suites.items():
            if name in (arguments.suites or suites):
                run()


if __name__ == "__main__":
    main()
