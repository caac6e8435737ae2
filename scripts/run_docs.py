"""Run the commands in the README and the docs, and write their real output under them.

    python scripts/run_docs.py [PAGE ...]

A `sh` block is run if it is about the files in examples/ or build/, without its installs. The `python` blocks of a page
run as one program. Output goes into the `text` block that follows a block directly, if there is one.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parent.parent
_BLOCK = re.compile(r"```(?P<language>sh|python)\n(?P<code>.*?)```\n(?P<output>\n```text\n.*?```\n)?", re.DOTALL)
_NEEDS_MORE = re.compile(r"^make ", re.MULTILINE)
_INSTALLS = re.compile(r"^.*pip install.*\n", re.MULTILINE)
_CHECK_FAILED = 1


def run_page(page: Path, folder: Path) -> str:
    """The page, with its outputs renewed."""
    program: list[str] = []

    def run(*command: str) -> subprocess.CompletedProcess[str]:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True)

    def renewed(block: re.Match[str]) -> str:
        code = block["code"]
        is_python = block["language"] == "python"
        if _NEEDS_MORE.search(code) or not (is_python or re.search("examples/|build/", code)):
            print(f"{page.name}: not run: {code.splitlines()[0]}")
            return block[0]
        program.extend([code] * is_python)
        command = (sys.executable, "-c", "\n".join(program)) if is_python else ("bash", "-ec", _INSTALLS.sub("", code))
        done = run(*command)
        if done.returncode and not (block["output"] and "FAILED" in done.stdout and done.returncode == _CHECK_FAILED):
            sys.exit(f"{page.name}: exit code {done.returncode} from\n{code}{done.stdout}{done.stderr}")
        return f"```{block['language']}\n{code}```\n" + f"\n```text\n{done.stdout}```\n" * bool(block["output"])

    return _BLOCK.sub(renewed, page.read_text())


def main(pages: list[Path]) -> None:
    for page in pages:
        with TemporaryDirectory() as folder:  # so that no page leans on another's files
            shutil.copytree(ROOT / "examples", Path(folder, "examples"))
            page.write_text(run_page(page, Path(folder)))


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])] or [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))])
