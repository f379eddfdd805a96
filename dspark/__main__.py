"""The command line: `dspark check`, `demo` and `support`, also as `python -m dspark`."""

import argparse
import dataclasses
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import dspark
from dspark.check.drafter import Drafter, load_drafter
from dspark.check.prediction import ENGINES, Status, predict_attention, predict_components
from dspark.check.report import format_report
from dspark.config import Config
from dspark.demo import report
from dspark.kernels.runtime.interpreter import INTERPRETED
from dspark.kernels.runtime.target import TARGETS
from dspark.supported import resolve_target, support
from dspark.testing.kernel_check import check_kernels

MODELS = {"v4-flash": Config.v4_flash, "v4-pro": Config.v4_pro, "v4.1-flash": Config.v41_flash}
SIZE_FIELDS = ("n_heads", "head_dim", "rope_head_dim", "window_size", "block_size")
DEFAULT_CHIP = "sm_90"  # of `dspark check` without a GPU
MAX_BATCH_SIZE = 512  # at this size, each CUDA graph of the PyTorch baseline needs gigabytes


def _build_parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--model", choices=MODELS, default="v4-flash", help="default: v4-flash")
    parser = argparse.ArgumentParser(prog="dspark")
    parser.add_argument("--version", action="version", version=f"dspark {dspark.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    description = "Print what the vLLM and SGLang plug-ins will replace for a checkpoint, and why."
    command = commands.add_parser("check", help=description, description=description)
    command.add_argument(
        "directory", type=Path, metavar="MODEL_DIRECTORY", help="has config.json and safetensors"
    )
    command.add_argument("--engine", choices=ENGINES, help="default: both")
    command.add_argument(
        "--tp-size", type=int, default=1, metavar="N", help="tensor-parallel ranks (default: 1)"
    )
    command.add_argument(
        "--chip", choices=TARGETS, help=f"default: the current GPU, or else {DEFAULT_CHIP}"
    )

    def add_command(name: str, description: str | None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, parents=[common], help=description, description=description
        )

    command = add_command("demo", report.__doc__)
    command.add_argument(
        "--batch", type=int, help="concurrent requests (default: 16, or 4 without a GPU)"
    )
    command.add_argument(
        "--seed", type=int, default=0, help="random seed of the trace and its data (default: 0)"
    )

    command = add_command(
        "support",
        "Print the attention kernel that supports a geometry, or why none does, and whether the "
        "vLLM and SGLang plug-ins keep their own.",
    )
    command.add_argument("--chip", choices=TARGETS, help="default: the current GPU")
    command.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    for field in SIZE_FIELDS:
        flag = f"--{field.replace('_', '-')}"
        command.add_argument(flag, type=int, metavar="N", help="default: the model's")
    return parser


def _run_check(args: argparse.Namespace) -> int:
    has_gpu = torch.cuda.is_available() and not INTERPRETED
    chip = args.chip or (None if has_gpu else DEFAULT_CHIP)
    target = resolve_target(chip)
    chip_label = chip or torch.cuda.get_device_name()
    if chip and not args.chip:
        chip_label += " (assumed; pass --chip for another)"
    try:
        drafter, head = load_drafter(args.directory, args.tp_size)
        predictions = {
            name: predict_components(ENGINES[name], drafter, head, target)
            for name in ([args.engine] if args.engine else ENGINES)
        }
    except (OSError, ValueError) as error:
        print("dspark check:", *str(error).splitlines(), file=sys.stderr)
        return 2
    print(format_report(drafter, head, chip_label, predictions), end="\n\n")
    page_sizes = [
        ENGINES[name].PAGE_SIZES[drafter.architecture]
        for name, statuses in predictions.items()
        if statuses["attention"].state == "ours"
    ]
    has_head = any(statuses["head"].state == "ours" for statuses in predictions.values())
    if not (has_gpu and resolve_target(None).arch == target.arch):
        print(f"No kernel was checked or timed, because no {chip} GPU is in use.")
    elif page_sizes or has_head:
        print("The kernels on this GPU, with random inputs:", flush=True)
        return 0 if check_kernels(drafter, head, page_sizes, has_head, on_gpu=True) else 1
    return 0


def _run_support(args: argparse.Namespace) -> int:
    sizes = {name: size for name in SIZE_FIELDS if (size := getattr(args, name)) is not None}
    preset, dtype = MODELS[args.model](), getattr(torch, args.dtype)
    geometry = dataclasses.asdict(preset) | sizes
    result = support(args.chip, dtype, **geometry)
    lines = [": ".join(filter(None, [result.kernel or "not supported", result.reason]))]
    if result:
        model_type = "deepseek_v41" if args.model == "v4.1-flash" else "deepseek_v4"
        settings, tp_size = dict(model_type=model_type), -(-preset.n_heads // geometry["n_heads"])
        drafter = Drafter(model_type, settings, dtype, geometry["block_size"], geometry, tp_size)
        lines += _describe_plugin_attention(drafter, args.chip, result.kernel)
    print(*lines, sep="\n")
    return 0 if result else 1


def _describe_plugin_attention(drafter: Drafter, chip: str | None, kernel: str | None) -> list[str]:
    """Return a line for each outcome in the plug-ins but that they run `kernel`, the fastest."""
    engines_by_status: dict[Status, list[str]] = {}
    for engine in ENGINES.values():
        status = predict_attention(engine, drafter, resolve_target(chip))
        if status.kernel != kernel or status.reason:
            engines_by_status.setdefault(status, []).append(engine.PLUGIN.engine)
    lines = []
    for status, names in engines_by_status.items():
        outcome = f"keep the engine's attention: {status.reason}"
        if status.kernel:
            outcome = f"run {status.kernel} only where the start-up check finds it faster"
        subject = f"The {' and '.join(names)} plug-in{'s' if len(names) > 1 else ' will'}"
        lines.append(f"{subject} {outcome}")
    return lines


def _run_demo(args: argparse.Namespace, argv: Sequence[str]) -> int:
    if not (INTERPRETED or torch.cuda.is_available()):
        # Triton has already read this variable, so only a new process can interpret the kernels.
        environment = os.environ | {"TRITON_INTERPRET": "1"}
        return subprocess.call([sys.executable, "-m", "dspark", *argv], env=environment)
    passed = report.run_demo(MODELS[args.model](), args.batch, args.seed, on_gpu=not INTERPRETED)
    return 0 if passed else 1


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _build_parser()
    args = parser.parse_args(argv)
    if args.command == "check":
        if args.tp_size < 1:
            parser.error(f"--tp-size: expected at least 1, got {args.tp_size}")
        return _run_check(args)
    if args.command == "support":
        if not (args.chip or torch.cuda.is_available()):
            parser.error(f"--chip: expected one of {', '.join(TARGETS)}, got no value and no GPU")
        try:
            return _run_support(args)
        except ValueError as error:  # an invalid DSPARK_DISABLE
            parser.error(str(error))
    if args.batch is not None and not 1 <= args.batch <= MAX_BATCH_SIZE:
        parser.error(f"--batch: expected 1 to {MAX_BATCH_SIZE}, got {args.batch}")
    return _run_demo(args, argv)


if __name__ == "__main__":
    sys.exit(main())
