"""Every GPU figure, in slices of time. It stops in time, keeps what it has, and goes on at the next call.

python -m benchmarks.gpu --seconds 540 [--data CIFAR100.npz] [--only tests ...] [--out runs/gpu] [--rehearse]

Each step has a process of its own, since a CUDA error spoils the rest of one. This file imports no torch.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CUDA_TESTS = ("tests/integration/devices/test_fast_path.py", "tests/contract/test_contract.py")
STEPS = ("tests", "graph-tests", "speed-resnet18", "speed-graphs", "speed-cnn", "can", "can-plus", "paper")
GRACE_SECONDS = 5
"""Between asking a step to stop and killing it."""
BAD_INPUT = 2


def read(out: Path, step: str) -> dict[str, Any]:
    path = out / f"{step}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def note(out: Path, step: str, changes: dict[str, Any]) -> None:
    """Add to a step's record, so that a kill leaves the old one or the new."""
    partial = out / f"{step}.partial"
    partial.write_text(json.dumps(read(out, step) | changes, indent=1))
    partial.replace(out / f"{step}.json")


def run_until(command: list[str], log: Path, end: float) -> int | None:
    """The exit code, or ``None`` if time ran out. Nothing that the command started outlives ``end``."""
    with log.open("ab") as file:
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "FLWR_TELEMETRY_ENABLED": "0"}
        process = subprocess.Popen(command, cwd=ROOT, env=offline, stdout=file, stderr=file, start_new_session=True)
    try:
        return process.wait(end - GRACE_SECONDS - time.monotonic())
    except subprocess.TimeoutExpired:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS - 1)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def advance(commands: dict[str, list[str]], out: Path, seconds: float, *, retry: bool) -> None:
    """A step that failed is tried again only with ``retry``. One that lacked a GPU or its data always is."""
    end = time.monotonic() + seconds
    for step, command in commands.items():
        record, log, started = read(out, step), out / f"{step}.log", time.monotonic()
        if record.get("status") == "done" or (record.get("status") == "failed" and not retry):
            continue
        if end - started < 2 * GRACE_SECONDS:
            return
        print(f"{step}: {end - started:.0f} s are left. Its log is {log}", file=sys.stderr, flush=True)
        code = run_until(command, log, end)
        status = {0: "done", None: "unfinished", BAD_INPUT: "refused"}.get(code, "failed")
        cause = log.read_text(errors="replace").strip().rpartition("\n")[2] if code else ""
        spent = record.get("seconds in all calls", 0) + time.monotonic() - started
        note(out, step, {"status": status, "cause": cause, "seconds in all calls": spent})


def show(out: Path, step: str) -> str:
    """Print what a step has, and return its status."""
    record = read(out, step)
    status = record.pop("status", "unfinished" if record else "not begun")
    outcomes = record.pop("outcomes", {})
    record |= {kind: list(outcomes.values()).count(kind) for kind in sorted(set(outcomes.values()))}
    record |= {name: kind for name, kind in outcomes.items() if kind == "failed"}
    print(f"{step}: {status}")
    for key, value in record.items():
        if value != "":
            print(f"  {key:<40} {f'{value:,.2f}' if isinstance(value, float) else value}")
    return status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=540, help="how long this call may take")
    parser.add_argument("--data", type=Path, default=Path("data"), help="CIFAR-100, as data.path takes it")
    parser.add_argument("--only", nargs="+", choices=STEPS, help="these steps, even if they failed before")
    parser.add_argument("--out", type=Path, help="runs/gpu, or runs/gpu-rehearsal")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny size whose figures mean nothing")
    arguments = parser.parse_args()
    if not 2 * GRACE_SECONDS < arguments.seconds < 1e6:
        parser.error(f"--seconds must be between {2 * GRACE_SECONDS} and a million")

    out = (arguments.out or Path("runs/gpu-rehearsal" if arguments.rehearse else "runs/gpu")).resolve()
    out.mkdir(parents=True, exist_ok=True)
    device, steps = "cpu" if arguments.rehearse else "cuda", arguments.only or STEPS
    if read(out, "all").get("device", device) != device:
        parser.error(f"{out} cannot hold both a rehearsal and real figures. Give another --out")
    note(out, "all", {"device": device})
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    command = [sys.executable, "-m", "benchmarks.gpu_steps", str(out), str(arguments.data.resolve()), device]
    advance({step: [*command, step] for step in steps}, out, arguments.seconds, retry=bool(arguments.only))
    statuses = {show(out, step) for step in steps}
    if statuses & {"unfinished", "not begun"}:
        print("To go on, give the same command again.", file=sys.stderr)
    sys.exit(BAD_INPUT if "refused" in statuses else "failed" in statuses)


if __name__ == "__main__":
    main()
