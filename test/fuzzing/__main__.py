"""Tries random programs or CSV files by seed, in worker processes, so that a crash is one more failure."""

import argparse
import collections
import concurrent.futures
import faulthandler
import importlib
import os
import signal
import subprocess
import sys
import traceback

_SEEDS_PER_WORKER = 250
_CPU_SECONDS_PER_SEED = 120
_MODULES = {
    "source": "source_programs",
    "sizes": "sized_programs",
    "transforms": "transformed_programs",
    "shared": "shared_programs",
    "nests": "loop_nests",
    "c": "exported_programs",
}
_QUICK_XLA = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)


def _module_for(kind):
    """Returns the one whose `check` takes a seed of this kind, unless `differential` does."""
    return importlib.import_module(f"fuzzing.{_MODULES[kind]}") if kind in _MODULES else None


def _work(kind, seeds):
    """Prints a line for each seed."""
    from fuzzing import csv_files, differential

    check = csv_files.check_file if kind == "csv" else getattr(_module_for(kind), "check", None)
    faulthandler.register(signal.SIGPROF, chain=True)  # prints the stack, and then the signal ends the process
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_PER_SEED)
        try:
            outcome = check(seed) if check else differential.compare(seed, kind != "native")
        except Exception as error:
            outcome = f"FAILED {type(error).__name__}: {str(error)!r:.200} {getattr(error, '__notes__', '')}"
        print(outcome.partition("\n")[0], flush=True)
    signal.setitimer(signal.ITIMER_PROF, 0)


def _show(kind, seed):
    from fuzzing import differential

    if module := _module_for(kind):
        print(module.nest_of(seed)[0] if kind == "nests" else module.source_of(seed))
        return print(module.check(seed))
    try:
        print(differential.compare(seed))
    except Exception:
        traceback.print_exc()
        if seed % 5 == 1:
            print(differential.meaning_program(seed)[0])
        elif seed % 5:
            print(differential.shrunk_source(seed))


def _outcomes(kind, seeds):
    outcomes = []
    while rest := seeds[len(outcomes) :]:
        command = [sys.executable, "-m", "fuzzing", kind, str(len(rest)), "--first", str(rest[0]), "--jobs", "0"]
        worker = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        outcomes += worker.stdout.splitlines()
        if len(outcomes) < len(seeds):
            outcomes.append(f"FAILED by a crash or the time limit, with status {worker.returncode}")
    for seed, outcome in zip(seeds, outcomes, strict=True):
        if outcome.startswith("FAILED"):
            print(f"seed {seed}: {outcome}", flush=True)
    return outcomes


def main():
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument(
        "kind",
        nargs="?",
        choices=["programs", "native", *_MODULES, "csv"],
        default="programs",
        help="native leaves XLA out",
    )
    parser.add_argument("count", nargs="?", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes; 0 works in this one")
    parser.add_argument("--show", type=int, metavar="SEED", help="prints its failure and its shrunk source")
    arguments = parser.parse_args()
    os.environ["TORCH_EXT_CACHE_DIR"] = ""
    # XLA's optimisation of machine code takes most of the time, and is not what is being tested.
    os.environ.setdefault("XLA_FLAGS", _QUICK_XLA)
    seeds = range(arguments.first, arguments.first + arguments.count)
    if arguments.show is not None:
        return _show(arguments.kind, arguments.show)
    if arguments.jobs == 0:
        return _work(arguments.kind, seeds)
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    batches = [seeds[k : k + _SEEDS_PER_WORKER] for k in range(0, len(seeds), _SEEDS_PER_WORKER)]
    with concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
        results = pool.map(lambda batch: _outcomes(arguments.kind, batch), batches)
        counts = collections.Counter(outcome.split()[0].rstrip(":").lower() for batch in results for outcome in batch)
    print(", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common()))
    return int("failed" in counts)


if __name__ == "__main__":
    sys.exit(main())
