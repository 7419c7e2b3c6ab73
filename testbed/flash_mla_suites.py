"""Run FlashMLA's own sparse prefill and decode tests, unchanged, through shared_ops.flash_mla.

Cases, seeds, inputs, references and checks are theirs. Only their timing loops are left out.
"""

import argparse
import ast
import io
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

from shared_ops import flash_mla
from shared_ops.runtime.usage import USAGE_DIR_VARIABLE, read_usage
from testbed import older_gpu

_PREFILL, _DECODE = "test_flash_mla_sparse_prefill", "test_flash_mla_sparse_decoding"
_WORKER_GB = 1.3  # a CUDA context, and what it may keep between cases
_KEPT_BYTES = 5e8
_ON_GPU = torch.cuda.is_available()
_empty_cache = torch.cuda.empty_cache
_room = None  # in a worker: the GB that are free, and the condition that guards them


@cache
def suites(checkout):
    """Each suite's cases, and the function that says whether one passes."""
    sys.modules["flash_mla"] = flash_mla
    sys.path.insert(0, str(checkout / "tests"))
    prefill, decode = import_module(_PREFILL), import_module(_DECODE)
    # The prefill cases are variables of that script's `if __name__ == "__main__"`.
    script, names = ast.parse(Path(prefill.__file__).read_text()).body[-1], dict(vars(prefill))
    lists = [x for x in script.body if isinstance(x, ast.Assign) and "case" in x.targets[0].id]
    exec(compile(ast.Module(lists, []), prefill.__file__, "exec"), names)
    decodes = [case.to_test_param() for case in decode.gen_testcase()]
    for cases in (names["testcases"], decodes):
        for number, case in enumerate(cases):
            case.seed, case.num_runs = number, 0  # the seed that their counter would give it
    return {
        "prefill": (names["testcases"], prefill.run_test),
        "decode": (decodes, lambda case: decode.test_flash_mla(case).is_correct),
    }


def gigabytes(case):
    """An estimate of its peak, which their inputs and their float32 reference set."""
    decode, heads, width = case.decode, case.h_q, case.d_qk
    tokens = case.s_q * (decode.b if decode else 1)
    picks = tokens * (case.topk + ((decode and decode.extra_topk) or 0))
    values = tokens * heads * 512
    gathering = picks * (6.2 * width + (0 if decode else 10 * heads))
    reference = max(gathering, picks * (4.2 * width + 13 * heads) + 16 * values, 44 * values)
    if not decode:
        peak = max(reference * case.check_correctness, 9 * tokens * case.s_kv) + 12 * values
    else:
        caches = (case.s_kv, decode.block_size), (decode.extra_s_k, decode.extra_block_size)
        rows = [decode.b * (2.7 * keys + 4 * page) for keys, page in caches if keys]
        peak = max(3400 * max(rows), reference) + 1900 * sum(rows) + 6 * values
    return 0.1 + peak / 1e9


def _compilation(case):
    decode = case.decode
    paging = decode and (decode.block_size, decode.extra_block_size, decode.have_extra_topk_length)
    return case.d_qk, case.have_topk_length, case.have_attn_sink, paging


def _start_worker(*room):
    """As their scripts begin."""
    global _room
    _room = room
    warnings.filterwarnings("ignore", "Using a non-tuple")
    torch.set_default_dtype(torch.bfloat16)
    torch.set_float32_matmul_precision("high")
    torch.cuda.empty_cache = lambda: None  # they call it for every case
    if _ON_GPU:
        torch.set_default_device("cuda:0")
    else:
        torch.cuda.synchronize, torch.Tensor.cuda = lambda: None, lambda tensor: tensor


@contextmanager
def _room_for(size):
    free, changed = _room
    with changed:
        changed.wait_for(lambda: free.value >= size)
        free.value -= size
    try:
        yield
    finally:
        with changed:
            free.value += size
            changed.notify_all()


def _run_group(checkout, group):
    """The verdict on each (suite, number), and what a case that did not pass printed."""
    results = {}
    for suite, number in group:
        (cases, passes), said = suites(checkout)[suite], io.StringIO()
        with _room_for(gigabytes(cases[number])), redirect_stdout(said):
            try:
                verdict = "passed" if passes(cases[number]) else "failed"
            except Exception as error:
                verdict = "out of memory" if "out of memory" in str(error) else "failed"
                traceback.print_exc(file=said)
            if torch.cuda.memory_reserved() > _KEPT_BYTES:
                _empty_cache()
        results[suite, number] = verdict, "" if verdict == "passed" else said.getvalue()
    return results


def _run(checkout, groups, workers, room_gb, verdicts):
    spawn = multiprocessing.get_context("spawn")
    room = spawn.RawValue("d", room_gb), spawn.Condition()
    with ProcessPoolExecutor(workers, spawn, _start_worker, room) as pool:
        for done in as_completed([pool.submit(_run_group, checkout, group) for group in groups]):
            for (suite, number), (verdict, said) in done.result().items():
                verdicts[suite, number] = verdict
                if said:
                    print(f"{suite} case {number}: {verdict}\n{said[-2000:]}")
            counts = Counter(f"{suite} {verdict}" for (suite, _), verdict in verdicts.items())
            print(", ".join(f"{n} {what}" for what, n in sorted(counts.items())), flush=True)


def _parse_arguments():
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("checkout", type=Path, help="of FlashMLA, which need not be built")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth case")
    parser.add_argument("--most-gb", type=float, default=torch.inf, help="only cases this small")
    parser.add_argument("--sm", type=int, choices=older_gpu.SHARED_MEMORY, help="on Hopper, pose")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    if not (args.checkout / "tests" / f"{_DECODE}.py").exists():
        parser.error(f"{args.checkout} has no tests/{_DECODE}.py")
    if min(args.every, args.workers) < 1:
        parser.error("--every and --workers must be at least 1")
    if args.sm and not (_ON_GPU and torch.cuda.get_device_capability() == (9, 0)):
        parser.error("--sm needs an sm90 GPU")
    return args


def main():
    args = _parse_arguments()
    chosen = {
        (suite, case.seed): case
        for suite, (cases, _) in suites(args.checkout).items()
        for case in cases[:: args.every]
        if gigabytes(case) <= args.most_gb
    }
    free_gb = torch.cuda.mem_get_info()[0] / 1e9 if _ON_GPU else 8
    workers = max(1, min(args.workers, int(free_gb / 4 / _WORKER_GB)))
    room_gb, groups, verdicts = free_gb - workers * _WORKER_GB, defaultdict(list), {}
    for key, case in chosen.items():
        if gigabytes(case) <= room_gb / 2:
            groups[_compilation(case)].append(key)
    os.environ.update(older_gpu.variables(args.sm) if args.sm else {}, OMP_NUM_THREADS="1")
    os.environ["TRITON_CACHE_MANAGER"] = "testbed.compile_once:LockedCache"
    with tempfile.TemporaryDirectory() as usage:
        os.environ[USAGE_DIR_VARIABLE] = usage
        _run(args.checkout, sorted(groups.values(), key=len)[::-1], workers, room_gb, verdicts)
        # The largest cases, and any that was underestimated, get the GPU to themselves.
        alone = [[key] for key in chosen if verdicts.get(key) in (None, "out of memory")]
        _run(args.checkout, alone, 1, torch.inf, verdicts)
        backends = {name for _, name in read_usage(usage)}
    passed = list(verdicts.values()).count("passed")
    print(f"{passed} of {len(chosen)} cases passed, on: {', '.join(sorted(backends))}")
    sys.exit(not backends or passed != len(chosen))


if __name__ == "__main__":
    main()
