"""Switch an engine's patch on or off for every process of this Python environment.

Engines start their ranks as fresh interpreters, through MPI, Ray or `spawn`, which neither run the
caller's `patch()` nor reliably inherit its variables. Each of them reads a `.pth` file.
"""

import argparse
import shutil
import site as python_site
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from dspark import import_hook, tokenspeed

HOOK_MODULE = "_dspark_on_import"

# The module after which each engine is patched. TensorRT-LLM's import each other in cycles, so
# only the end of the top-level import is safe.
WATCHED_MODULES = {"trtllm": "tensorrt_llm", "tokenspeed": tokenspeed.MODEL}


def enable(engine: str, site: Path, **options: bool) -> None:
    shutil.copyfile(import_hook.__file__, site / f"{HOOK_MODULE}.py")
    call = f"watch({WATCHED_MODULES[engine]!r}, 'dspark.{engine}', **{options})"
    _get_pth_file(engine, site).write_text(f"import {HOOK_MODULE}; {HOOK_MODULE}.{call}\n")


def disable(engine: str, site: Path) -> None:
    _get_pth_file(engine, site).unlink(missing_ok=True)
    if not any(_get_pth_file(other, site).exists() for other in WATCHED_MODULES):
        (site / f"{HOOK_MODULE}.py").unlink(missing_ok=True)


def _is_site_directory(site: Path) -> bool:
    """Return whether this Python reads `.pth` files there, or that of another environment does."""
    site, directories = site.resolve(), python_site.getsitepackages()
    if python_site.ENABLE_USER_SITE:
        directories.append(python_site.getusersitepackages())
    if site in (Path(directory).resolve() for directory in directories):
        return True
    has_site_name = any(site.match(f"lib*/python*/{kind}-packages") for kind in ("site", "dist"))
    return site.is_dir() and has_site_name and any(site.parents[2].glob("bin/python*"))


def _get_pth_file(engine: str, site: Path) -> Path:
    return site / f"dspark-{engine}.pth"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m dspark.autopatch", description=__doc__)
    parser.add_argument("action", choices=["enable", "disable"])
    parser.add_argument("engine", choices=list(WATCHED_MODULES))
    parser.add_argument(
        "--replace-fused", action="store_true", help="trtllm: also replace its fused attention"
    )
    parser.add_argument(
        "--site",
        type=Path,
        default=Path(sysconfig.get_path("purelib")),
        help="the site-packages directory to write to (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if args.replace_fused and args.engine != "trtllm":
        parser.error("--replace-fused applies only to trtllm")
    pth_file = _get_pth_file(args.engine, args.site)
    is_no_op = args.action == "disable" and not pth_file.exists()
    if (is_no_op or args.action == "enable") and not _is_site_directory(args.site):
        parser.error(
            f"--site {args.site} has no effect: no Python reads that directory at start-up. "
            f"This one reads {parser.get_default('site')}"
        )
    try:
        if args.action == "enable":
            options = {"replace_fused": True} if args.replace_fused else {}
            enable(args.engine, args.site, **options)
        else:
            disable(args.engine, args.site)
    except OSError as error:
        parser.error(f"{error}; --site names another site-packages directory")
    if is_no_op:
        print(f"no effect: {args.engine} is not enabled in {args.site}")
    else:
        print(f"{args.action}d for new processes: {pth_file}")


if __name__ == "__main__":
    main()
